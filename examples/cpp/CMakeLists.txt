cmake_minimum_required(VERSION 3.24)
project(millpond_examples LANGUAGES CXX)
find_package(millpond REQUIRED)

add_executable(pool_cpu pool_cpu.cpp)
target_link_libraries(pool_cpu PRIVATE millpond::millpond)

if(millpond_WITH_CUDA)
  add_executable(scatter_cuda scatter_cuda.cpp)
  target_link_libraries(scatter_cuda PRIVATE millpond::millpond CUDA::cudart_static)
endif()
