kvtier_add_test(storage claim_test.cc conformance_test.cc disk_fault_test.cc disk_operator_test.cc
  disk_read_only_test.cc disk_test.cc host_pool_test.cc redis_server.cc store_support.cc
  tcp_proxy.cc valkey_login_test.cc valkey_network_test.cc valkey_test.cc)
if(KVTIER_TLS AND TARGET OpenSSL::SSL)
  target_sources(kvtier-storage-test PRIVATE valkey_tls_test.cc)
else()
  target_sources(kvtier-storage-test PRIVATE valkey_no_tls_test.cc)
endif()

# Every build compiles the fuzzer, so that it cannot rot; only clang can link it.
add_library(kvtier_storage_fuzzer OBJECT reader_fuzzer.cc)
target_include_directories(kvtier_storage_fuzzer
  PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(kvtier_storage_fuzzer PUBLIC kvtier_internals)
if(KVTIER_SANITIZE MATCHES "fuzzer-no-link")
  add_executable(kvtier-storage-fuzzer)
  target_link_libraries(kvtier-storage-fuzzer PRIVATE kvtier_storage_fuzzer)
  target_link_options(kvtier-storage-fuzzer PRIVATE -fsanitize=fuzzer)
endif()
