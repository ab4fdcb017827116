kvtier_add_test(pools host_pool_test.cc pool_test.cc)
