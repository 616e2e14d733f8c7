find_package(GTest QUIET)
if(GTest_FOUND)
  file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
  add_executable(millpond_tests ${test_sources})
  target_include_directories(millpond_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(millpond_tests PRIVATE millpond GTest::gtest_main)
  add_test(NAME api COMMAND millpond_tests)
else()
  add_test(NAME api COMMAND ${CMAKE_COMMAND} -E echo "skipped: GoogleTest is not installed")
  set_tests_properties(api PROPERTIES SKIP_REGULAR_EXPRESSION skipped)
endif()

# Installs the library, builds the examples against it as an outside project would, and runs the one for the CPU.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME find_package COMMAND ${CMAKE_CTEST_COMMAND}
  --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp ${CMAKE_CURRENT_BINARY_DIR}/examples
  --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix} --test-command pool_cpu)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed)
