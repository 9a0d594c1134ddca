// Runs the compiled model on an input of ones, and prints its output.
// Usage: run_model 1 3 224 224

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <iostream>
#include <new>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

// TVM's kernels expect their tensors to be aligned.
struct Aligned {
  static constexpr std::align_val_t kAlignment{64};
  void AllocData(DLTensor* t) { t->data = ::operator new(ffi::GetDataSize(*t), kAlignment); }
  void FreeData(DLTensor* t) { ::operator delete(t->data, kAlignment); }
};

int main(int argc, char** argv) try {
  std::vector<int64_t> shape;
  for (int i = 1; i < argc; ++i) shape.push_back(std::stoll(argv[i]));

  constexpr int kPooledAllocator = 2;
  ffi::Module library = ffi::Module::LoadFromFile(network_LIBRARY);
  auto vm = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  vm->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);

  auto input = ffi::Tensor::FromNDAlloc(Aligned{}, ffi::Shape(shape), DLDataType{kDLFloat, 32, 1},
                                        DLDevice{kDLCPU, 0});
  std::fill_n(static_cast<float*>(input.data_ptr()), input.numel(), 1.0f);

  auto output = vm->GetFunction("main").value()(input).cast<ffi::Tensor>();
  const auto* values = static_cast<const float*>(output.data_ptr());
  for (int64_t i = 0; i < output.numel(); ++i) std::cout << values[i] << "\n";
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\nGive the input's shape, as in: run_model 1 3 224 224\n";
  return 1;
}
