target_sources(kvtier PRIVATE
  backup_batch.cc budget.cc cache_state.cc deferred_steps.cc device_link.cc flush.cc kv_cache.cc
  group_tiers.cc live_request.cc open_step.cc full_table.cc partings.cc request_fetch.cc running_prompts.cc tail_table.cc tail_table_backups.cc tail_table_steps.cc full_table_backups.cc
  full_table_steps.cc prefetch.cc prefetch_state.cc request.cc sequence.cc step.cc step_pages.cc
  step_state.cc transfer_monitor.cc)
