target_sources(kvtier PRIVATE host_layout.cc host_pool.cc packed_layout.cc pinning.cc)
