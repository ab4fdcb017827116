# The stress command uses these too.
add_library(kvtier_cache_users OBJECT random_user.cc stand_in.cc ../storage/redis_server.cc
  ../storage/tcp_proxy.cc)
target_link_libraries(kvtier_cache_users PRIVATE kvtier_test_support)
target_precompile_headers(kvtier_cache_users REUSE_FROM kvtier_test_support)
# It fills and compares every byte.
set_source_files_properties(stand_in.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)

kvtier_add_test(cache distant_store_test.cc exclusive_test.cc flush_test.cc groups_test.cc
  kv_cache_test.cc model_test.cc order_test.cc prefetch_test.cc refusal_test.cc sequence_test.cc
  small_host_test.cc storage_test.cc store_levels_test.cc stored_identity_test.cc traffic_test.cc
  ../index/eviction_workloads.cc)
target_link_libraries(kvtier-cache-test PRIVATE kvtier_cache_users)
