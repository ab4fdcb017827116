kvtier_add_test(tier host_tier_test.cc page_tier_test.cc)
