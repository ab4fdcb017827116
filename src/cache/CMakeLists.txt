target_sources(kvtier PRIVATE
  backup_batch.cc cache_state.cc cache_tier.cc kv_cache.cc prefetch.cc
  prepare_step.cc sequence.cc sequence_state.cc step.cc step_state.cc storage_tier.cc
  transfer_monitor.cc)
