# Every build compiles the fuzzer, and a test gives it seeded input. Only clang can link it alone.
add_library(kvtier_server_fuzzer OBJECT message_fuzzer.cc)
target_include_directories(kvtier_server_fuzzer
  PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(kvtier_server_fuzzer
  SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated ${KVTIER_FLATBUFFERS_INCLUDE_DIR})
target_link_libraries(kvtier_server_fuzzer PUBLIC kvtier_internals)
add_dependencies(kvtier_server_fuzzer kvtier-protocol)
if(KVTIER_SANITIZE MATCHES "fuzzer-no-link")
  add_executable(kvtier-server-fuzzer)
  target_link_libraries(kvtier-server-fuzzer PRIVATE kvtier_server_fuzzer)
  target_link_options(kvtier-server-fuzzer PRIVATE -fsanitize=fuzzer)
endif()

if(NOT KVTIER_BUILD_PROGRAMS)
  return()
endif()

# These tests run the kvtier command and a worker, which they find beside themselves.
add_executable(kvtier-server-worker worker.cc)
target_link_libraries(kvtier-server-worker PRIVATE kvtier_test_support)
target_precompile_headers(kvtier-server-worker REUSE_FROM kvtier_test_support)

kvtier_add_test(server child_process.cc host_cache_test.cc outage_test.cc pools_test.cc
  protocol_test.cc shared_pool_test.cc)
target_link_libraries(kvtier-server-test PRIVATE kvtier_server_fuzzer)
add_dependencies(kvtier-server-test kvtier-command kvtier-server-worker)
