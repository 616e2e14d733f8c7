# Compilers and their flags.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(ccache ccache)
if(ccache)
  # With relative paths, every checkout shares the same cached objects.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${ccache})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(nvcc OR CMAKE_CUDA_COMPILER)
  option(MILLPOND_CUDA "Build the CUDA kernels" ON)
endif()

if(MILLPOND_CUDA)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${nvcc})
  endif()
  include(cmake/CudaArchitectures.cmake)
  enable_language(CUDA)
  set(least_nvcc 12.2)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS least_nvcc)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is version ${CMAKE_CUDA_COMPILER_VERSION}, but millpond needs nvcc "
      "${least_nvcc} or later. Name another in CUDACXX, or leave CUDA out with CMAKE_ARGS=-DMILLPOND_CUDA=OFF.")
  endif()
  # This level is for the host code, which only launches. A higher one makes the build a tenth longer.
  string(REPLACE -O3 -O2 CMAKE_CUDA_FLAGS_RELEASE "${CMAKE_CUDA_FLAGS_RELEASE}")
  # Of cooperative groups we use only the grid's barrier. The rest would bring in libcu++, at seconds for each file.
  add_compile_definitions($<$<COMPILE_LANGUAGE:CUDA>:_CG_LIMIT_INCLUDED_DEPENDENCIES>)
endif()

# No multiply and add is fused unless the source says so: a box's geometry must come out the same in every kernel.
# Warning 177 takes a trait that only some instantiations read for an unused member.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-ffp-contract=off;-fno-math-errno>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;--diag-suppress=177;-Xfatbin=-compress-all>")

set(MILLPOND_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined")
if(MILLPOND_SANITIZE)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${MILLPOND_SANITIZE};-fno-sanitize-recover=all;-g1;-O1>")
  add_link_options(-fsanitize=${MILLPOND_SANITIZE})
endif()
