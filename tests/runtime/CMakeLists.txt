kvtier_add_test(runtime device_test.cc)
