kvtier_add_test(cache-ops
  arguments_test.cc copy_blocks_test.cc find_slots_test.cc model.cc reshape_and_cache_test.cc
  sizes_test.cc)
# The reference goes through every element.
set_source_files_properties(model.cc PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
if(KVTIER_HAVE_CUDA)
  target_sources(kvtier-cache-ops-test PRIVATE graph_test.cc)
  target_link_libraries(kvtier-cache-ops-test PRIVATE CUDA::cudart_static)
endif()
