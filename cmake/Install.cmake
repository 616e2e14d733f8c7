# `cmake --install`, for find_package(millpond).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/millpond)
install(TARGETS millpond EXPORT millpond-targets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT millpond-targets NAMESPACE millpond:: DESTINATION ${package_folder})
configure_package_config_file(cmake/millpond-config.cmake.in millpond-config.cmake INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(millpond-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/millpond-config.cmake ${PROJECT_BINARY_DIR}/millpond-config-version.cmake
  DESTINATION ${package_folder})
