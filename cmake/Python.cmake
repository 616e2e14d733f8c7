# The extension module millpond._core. It links no framework.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)

function(find_python_package name result)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

find_python_package(nanobind nanobind_folder)
find_package(nanobind CONFIG REQUIRED HINTS ${nanobind_folder}/cmake)

# dlpack.h 1.3 comes with apache-tvm-ffi and with torch. It is copied, as its neighbours there would shadow our headers.
find_python_package(tvm_ffi tvm_folder)
find_python_package(torch torch_folder)
find_file(MILLPOND_DLPACK_HEADER dlpack.h REQUIRED
  HINTS ${tvm_folder}/include/dlpack ${torch_folder}/include/ATen PATH_SUFFIXES dlpack)
configure_file(${MILLPOND_DLPACK_HEADER} dlpack/dlpack.h COPYONLY)

file(GLOB binding_sources CONFIGURE_DEPENDS python/binding/*.cpp python/operators/*.cpp)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_include_directories(_core PRIVATE src python)
target_include_directories(_core SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/dlpack)
target_link_libraries(_core PRIVATE millpond)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION millpond)
  # Metal compiles these on the user's machine.
  install(DIRECTORY src/ DESTINATION millpond/_kernels FILES_MATCHING
    REGEX "/portable/.*\\.h$" PATTERN "*.metal" PATTERN entry.h PATTERN cpu EXCLUDE PATTERN cuda EXCLUDE)
  # And the adapter is compiled there, for the torch that is installed.
  install(DIRECTORY include/millpond python/adapter DESTINATION millpond/_adapter_source)
  install(FILES python/operators/operators.h DESTINATION millpond/_adapter_source/operators)
else()
  # Always, as another build folder may have put its own there since.
  add_custom_target(place_core ALL ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:_core> ${PROJECT_SOURCE_DIR}/python/millpond
    DEPENDS _core)
endif()
