target_sources(kvtier PRIVATE host_layout.cc host_pool.cc pinning.cc)
