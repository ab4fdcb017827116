target_sources(kvtier PRIVATE backlog.cc fence.cc geometry.cc model_geometry.cc host_memory.cc log.cc memory_budget.cc
  memory_limits.cc pool_ledger.cc
  page_allocator.cc run_list.cc units.cc)
target_link_libraries(kvtier PRIVATE spdlog::spdlog PkgConfig::kvtier_numa)
