# Installs the headers, the library, its CMake package, the kvtier command and kvtier-replay.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(DIRECTORY include/kvtier TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/kvtier)
install(TARGETS kvtier EXPORT kvtierTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

if(KVTIER_BUILD_PROGRAMS)
  if(BUILD_SHARED_LIBS)
    file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_property(TARGET kvtier-command kvtier-replay
      APPEND PROPERTY INSTALL_RPATH $ORIGIN/${bin_to_lib})
  endif()
  install(TARGETS kvtier-command kvtier-replay)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/kvtier)
get_target_property(kvtier_library_type kvtier TYPE)
configure_file(cmake/kvtierConfig.cmake.in package/kvtierConfig.cmake @ONLY)
# What is public keeps working in every later release.
write_basic_package_version_file(package/kvtierConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT kvtierTargets NAMESPACE kvtier:: DESTINATION ${package_dir})
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_dir})
