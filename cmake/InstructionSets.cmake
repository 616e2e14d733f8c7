# Builds the files in simd/ folders once for each instruction set. See src/runtime/cpu/simd/vectors.h.
file(GLOB_RECURSE simd_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER simd_sources INCLUDE REGEX /cpu/simd/)

function(add_instruction_set isa)
  add_library(simd_${isa} OBJECT ${simd_sources})
  target_include_directories(simd_${isa} PRIVATE include src)
  target_compile_definitions(simd_${isa} PRIVATE MILLPOND_ISA=${isa})
  # Optimised even in a debug build, which would otherwise leave copies of shared inline functions.
  # No vector is passed to a function that is not inlined, so their calling convention does not matter.
  target_compile_options(simd_${isa} PRIVATE ${ARGN} -fno-trapping-math -Wno-psabi $<$<CONFIG:Debug>:-O3>)
  target_sources(millpond PRIVATE $<TARGET_OBJECTS:simd_${isa}>)
endfunction()

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" MILLPOND_X86)
add_instruction_set(kBaseline)
if(MILLPOND_X86)
  add_instruction_set(kAvx2 -mavx2 -mfma -mf16c)
  add_instruction_set(kAvx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
