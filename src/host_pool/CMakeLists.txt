target_sources(kvtier PRIVATE host_layout.cc host_memory.cc host_pool.cc memory_budget.cc pinning.cc)
target_link_libraries(kvtier PRIVATE PkgConfig::kvtier_numa)
