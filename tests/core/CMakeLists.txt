kvtier_add_test(core geometry_test.cc log_test.cc model_config_test.cc
  model_geometry_test.cc units_test.cc)
