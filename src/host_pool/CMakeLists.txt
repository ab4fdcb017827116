target_sources(kvtier PRIVATE host_layout.cc host_memory.cc host_pool.cc memory_budget.cc pinning.cc)

pkg_check_modules(NUMA REQUIRED IMPORTED_TARGET numa)
target_link_libraries(kvtier PRIVATE PkgConfig::NUMA)
