target_sources(kvtier PRIVATE
  backup_batch.cc budget.cc cache_state.cc deferred_steps.cc demotion.cc device_link.cc flush.cc
  full_table.cc full_table_backups.cc full_table_steps.cc group_tiers.cc kv_cache.cc live_request.cc
  open_step.cc partings.cc prefetch.cc prefetch_state.cc request.cc request_fetch.cc
  running_prompts.cc sequence.cc step.cc step_pages.cc step_state.cc tail_table.cc
  tail_table_backups.cc tail_table_steps.cc transfer_monitor.cc)
