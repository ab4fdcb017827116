kvtier_add_test(index page_hasher_test.cc page_index_test.cc)
kvtier_add_test(eviction eviction_test.cc eviction_workloads.cc window_eviction_test.cc)
