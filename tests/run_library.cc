// Runs a compiled model where there is no Python. Usage: run_library LIBRARY
// Tensors come on stdin and leave on stdout, each as a line "dtype rank extents..." and its bytes.

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <iostream>
#include <new>
#include <string>
#include <vector>

namespace ffi = tvm::ffi;

struct Aligned {
  static constexpr std::align_val_t kAlignment{64};
  void AllocData(DLTensor* t) { t->data = ::operator new(ffi::GetDataSize(*t), kAlignment); }
  void FreeData(DLTensor* t) { ::operator delete(t->data, kAlignment); }
};

std::vector<ffi::Tensor> Read() {
  std::vector<ffi::Tensor> tensors;
  std::string dtype;
  for (size_t rank; std::cin >> dtype >> rank;) {
    std::vector<int64_t> shape(rank);
    for (int64_t& extent : shape) std::cin >> extent;
    auto tensor = ffi::Tensor::FromNDAlloc(Aligned{}, ffi::Shape(shape),
                                           ffi::StringToDLDataType(dtype), DLDevice{kDLCPU, 0});
    std::cin.ignore().read(static_cast<char*>(tensor.data_ptr()), ffi::GetDataSize(tensor));
    tensors.push_back(tensor);
  }
  return tensors;
}

void Write(const ffi::Any& value) {
  if (auto fields = value.as<ffi::Array<ffi::Any>>()) {
    for (const ffi::Any& field : *fields) Write(field);
    return;
  }
  auto tensor = value.cast<ffi::Tensor>();
  std::cout << ffi::DLDataTypeToString(tensor.dtype()) << " " << tensor.ndim();
  for (int64_t extent : tensor.shape()) std::cout << " " << extent;
  std::cout << "\n";
  std::cout.write(static_cast<const char*>(tensor.data_ptr()) + tensor.byte_offset(),
                  ffi::GetDataSize(tensor));
}

int main(int, char** argv) try {
  constexpr int kPooledAllocator = 2;
  ffi::Module library = ffi::Module::LoadFromFile(argv[1]);
  auto vm = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  vm->GetFunction("vm_initialization").value()(static_cast<int>(kDLCPU), 0, kPooledAllocator);

  std::vector<ffi::Tensor> inputs = Read();
  std::vector<ffi::AnyView> arguments(inputs.begin(), inputs.end());
  ffi::Any result;
  vm->GetFunction("main").value().CallPacked(arguments.data(), arguments.size(), &result);
  Write(result);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
