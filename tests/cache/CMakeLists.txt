kvtier_add_test(cache kv_cache_test.cc model_test.cc order_test.cc refusal_test.cc sequence_test.cc
  stand_in.cc storage_test.cc traffic_test.cc ../storage/redis_server.cc)
