# Sets CMAKE_CUDA_ARCHITECTURES: those asked for, or else this machine's GPUs, or else every GPU from 7.5 up.

function(architectures_of_this_machine result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE present ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]\n" present "${present}")
  list(TRANSFORM present REPLACE "([0-9]+)\\.([0-9])\n" "\\1\\2")
  list(REMOVE_DUPLICATES present)

  set(compiler ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX})
  list(GET compiler 0 compiler)
  execute_process(COMMAND ${compiler} --list-gpu-arch OUTPUT_VARIABLE known ERROR_QUIET)
  set(chosen "")
  foreach(architecture ${present})
    if(architecture GREATER_EQUAL 75 AND known MATCHES "compute_${architecture}\n")
      list(APPEND chosen ${architecture}-real)
    endif()
  endforeach()
  if(NOT chosen)
    # A GPU runs the code of an earlier one in its generation, and generations after these compile the PTX.
    set(chosen 75-real 80-real 90-real)
  endif()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

if(DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES})
else()
  set(architectures $ENV{CUDAARCHS})
endif()
if(NOT architectures OR architectures STREQUAL "native")
  architectures_of_this_machine(architectures)
endif()

# The newest always comes with its PTX, so that the build runs on later GPUs.
list(SORT architectures COMPARE NATURAL)
list(TRANSFORM architectures REPLACE "-real$" "" AT -1)
set(CMAKE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to build for" FORCE)
