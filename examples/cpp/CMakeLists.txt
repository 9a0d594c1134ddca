cmake_minimum_required(VERSION 3.20)
project(run_model CXX)

find_package(tvm_layout_ext CONFIG REQUIRED)

set(MODEL "" CACHE FILEPATH "A model with one float32 input and one float32 output")
if(NOT MODEL)
  message(FATAL_ERROR "Name the model to compile, with -DMODEL=/path/to/model.onnx")
endif()
set(MODEL_TARGET "" CACHE STRING "A TVM target; default: this CPU")
if(MODEL_TARGET)
  set(target TARGET "${MODEL_TARGET}")
endif()
tvm_layout_ext_add_model(network MODEL "${MODEL}" ${target})

add_executable(run_model main.cc)
target_link_libraries(run_model PRIVATE network)
