target_sources(kvtier PRIVATE
  backup_batch.cc budget.cc cache_state.cc deferred_steps.cc device_link.cc flush.cc kv_cache.cc
  group_tiers.cc live_request.cc open_step.cc page_table.cc page_table_backups.cc
  page_table_steps.cc prefetch.cc prefetch_state.cc request.cc sequence.cc step.cc step_pages.cc
  step_state.cc transfer_monitor.cc)
