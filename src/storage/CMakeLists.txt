include(CheckCXXSymbolExists)

# Adds the sources that follow, which alone see the headers of the pkg-config `package`.
function(kvtier_sources_using package)
  target_sources(kvtier PRIVATE ${ARGN})
  target_link_libraries(kvtier PRIVATE $<LINK_ONLY:PkgConfig::kvtier_${package}>)
  list(TRANSFORM kvtier_${package}_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE flags)
  list(REMOVE_ITEM flags -isystem/usr/include)
  if(flags)
    set_property(SOURCE ${ARGN} TARGET_DIRECTORY kvtier APPEND PROPERTY COMPILE_OPTIONS ${flags})
  endif()
endfunction()

function(kvtier_define_in source name)
  set_property(SOURCE ${source} TARGET_DIRECTORY kvtier APPEND PROPERTY COMPILE_DEFINITIONS ${name})
endfunction()

target_sources(kvtier PRIVATE page_store.cc stacked_store.cc store_report.cc store_url.cc)
target_sources(kvtier PRIVATE
  disk/claim_table.cc disk/disk_catalog.cc disk/disk_store.cc disk/disk_survey.cc disk/file.cc
  disk/file_size_limit.cc disk/index_snapshot.cc disk/read_only_store.cc disk/segment.cc
  disk/store_directory.cc)

kvtier_sources_using(libxxhash record.cc)
set(CMAKE_REQUIRED_INCLUDES ${kvtier_libxxhash_INCLUDE_DIRS})
set(CMAKE_REQUIRED_LIBRARIES ${kvtier_libxxhash_LINK_LIBRARIES})
check_cxx_symbol_exists(XXH3_64bits_dispatch xxh_x86dispatch.h KVTIER_HAS_XXH3_DISPATCH)
if(KVTIER_HAS_XXH3_DISPATCH)
  kvtier_define_in(record.cc KVTIER_HAS_XXH3_DISPATCH)
endif()

if(TARGET PkgConfig::kvtier_liburing)
  kvtier_sources_using(liburing disk/page_queue.cc)
  kvtier_define_in(disk/page_queue.cc KVTIER_HAS_LIBURING)
else()
  target_sources(kvtier PRIVATE disk/page_queue.cc)
  message(STATUS "kvtier: without liburing; the disk store moves one page at a time")
endif()

if(TARGET PkgConfig::kvtier_hiredis)
  kvtier_sources_using(hiredis valkey/valkey_claims.cc valkey/valkey_connection.cc
    valkey/valkey_exchange.cc valkey/valkey_options.cc valkey/valkey_servers.cc
    valkey/valkey_store.cc valkey/valkey_survey.cc)
  target_sources(kvtier PRIVATE valkey/channel.cc valkey/password.cc)
  target_link_libraries(kvtier PRIVATE $<BUILD_INTERFACE:Boost::headers>)
  if(KVTIER_TLS AND TARGET OpenSSL::SSL)
    target_sources(kvtier PRIVATE valkey/tls.cc)
    target_link_libraries(kvtier PRIVATE OpenSSL::SSL)
  else()
    target_sources(kvtier PRIVATE valkey/tls_absent.cc)
    message(STATUS "kvtier: without libssl; the Valkey store has no TLS")
  endif()
else()
  target_sources(kvtier PRIVATE valkey/valkey_absent.cc)
  message(STATUS "kvtier: without hiredis; the Valkey store is left out")
endif()
