include(CheckCXXSymbolExists)

option(KVTIER_LIBURING "Use io_uring in the disk store where liburing is found" ON)
option(KVTIER_HIREDIS "Build the Valkey store where hiredis is found" ON)

# Adds the sources that follow, which alone see the headers of the pkg-config `package`.
function(kvtier_sources_using package)
  target_sources(kvtier PRIVATE ${ARGN})
  target_link_libraries(kvtier PRIVATE ${${package}_LINK_LIBRARIES})
  list(TRANSFORM ${package}_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE flags)
  list(REMOVE_ITEM flags -isystem/usr/include)
  set_property(SOURCE ${ARGN} TARGET_DIRECTORY kvtier APPEND PROPERTY COMPILE_OPTIONS ${flags})
endfunction()

function(kvtier_define_in source name)
  set_property(SOURCE ${source} TARGET_DIRECTORY kvtier APPEND PROPERTY COMPILE_DEFINITIONS ${name})
endfunction()

target_sources(kvtier PRIVATE disk_catalog.cc disk_store.cc file.cc page_store.cc segment.cc
  stacked_store.cc store_directory.cc store_url.cc)

pkg_check_modules(XXHASH REQUIRED libxxhash>=0.8)
kvtier_sources_using(XXHASH record.cc)
set(CMAKE_REQUIRED_INCLUDES ${XXHASH_INCLUDE_DIRS})
set(CMAKE_REQUIRED_LIBRARIES ${XXHASH_LINK_LIBRARIES})
check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h KVTIER_HAS_XXH3_DISPATCH)
if(KVTIER_HAS_XXH3_DISPATCH)
  kvtier_define_in(record.cc KVTIER_HAS_XXH3_DISPATCH)
endif()

if(KVTIER_LIBURING)
  pkg_check_modules(LIBURING liburing)
endif()
if(KVTIER_LIBURING AND LIBURING_FOUND)
  kvtier_sources_using(LIBURING page_queue.cc)
  kvtier_define_in(page_queue.cc KVTIER_HAS_LIBURING)
else()
  target_sources(kvtier PRIVATE page_queue.cc)
  message(STATUS "kvtier: without liburing; the disk store moves one page at a time")
endif()

if(KVTIER_HIREDIS)
  pkg_check_modules(HIREDIS hiredis>=0.14)
endif()
if(KVTIER_HIREDIS AND HIREDIS_FOUND)
  kvtier_sources_using(HIREDIS
    valkey_connection.cc valkey_exchange.cc valkey_servers.cc valkey_store.cc)
  target_link_libraries(kvtier PRIVATE Boost::headers)
else()
  target_sources(kvtier PRIVATE valkey_absent.cc)
  message(STATUS "kvtier: without hiredis; the Valkey store is left out")
endif()
