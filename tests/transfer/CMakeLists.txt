kvtier_add_test(transfer
  bad_input_test.cc copy_test.cc lifetime_test.cc order_test.cc packed_test.cc planner_test.cc rig.cc)
if(KVTIER_HAVE_CUDA)
  target_sources(kvtier-transfer-test PRIVATE cuda_test.cc)
  target_link_libraries(kvtier-transfer-test PRIVATE CUDA::cudart_static)
endif()
