# Lets cpack put what Install.cmake installs into an archive and a Debian package.
set(CPACK_GENERATOR TGZ DEB)
set(CPACK_PACKAGE_CONTACT "The kvtier project")
set(CPACK_PACKAGE_DESCRIPTION "The C++ library, its headers, its CMake package and the kvtier command.")
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
# A source package would take in the build folders. git archive makes one.
set(CPACK_SOURCE_GENERATOR "")

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ${BUILD_SHARED_LIBS})
# dpkg-shlibdeps adds what the binaries load. These are what kvtierConfig.cmake looks for.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(debian_packages libabsl-dev)
if(NOT BUILD_SHARED_LIBS)
  list(TRANSFORM kvtier_modules REPLACE "^(lib)?(.+)$" "lib\\2-dev" OUTPUT_VARIABLE module_packages)
  list(APPEND debian_packages libspdlog-dev libssl-dev pkg-config ${module_packages})
endif()
list(JOIN debian_packages ", " CPACK_DEBIAN_PACKAGE_DEPENDS)

include(CPack)
