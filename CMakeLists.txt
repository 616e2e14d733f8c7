cmake_minimum_required(VERSION 3.24)
project(millpond VERSION 0.1.0 LANGUAGES CXX)

include(cmake/Compilers.cmake)

option(MILLPOND_PYTHON "Build the Python extension" OFF)
option(MILLPOND_TESTS "Build the C++ tests" OFF)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER host_sources EXCLUDE REGEX /cpu/simd/)
add_library(millpond STATIC ${host_sources})
add_library(millpond::millpond ALIAS millpond)
target_compile_features(millpond PUBLIC cxx_std_17)
target_include_directories(millpond
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
find_package(Threads REQUIRED)
target_link_libraries(millpond PRIVATE Threads::Threads)
include(cmake/InstructionSets.cmake)
# These only list launches, once for each dtype, and would take long to optimise further.
file(GLOB metal_plans src/*/metal/*.cpp)
set_source_files_properties(${metal_plans} PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)

if(MILLPOND_CUDA)
  find_package(CUDAToolkit REQUIRED)
  file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS src/*.cu)
  target_sources(millpond PRIVATE ${device_sources})
  target_compile_definitions(millpond PRIVATE MILLPOND_WITH_CUDA)
  # The static runtime opens the driver on first use, so the library loads on a machine without one.
  target_link_libraries(millpond PRIVATE CUDA::cudart_static)
endif()

if(MILLPOND_PYTHON OR SKBUILD)
  include(cmake/Python.cmake)
endif()
if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(MILLPOND_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
