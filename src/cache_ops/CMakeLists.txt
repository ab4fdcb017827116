target_sources(kvtier PRIVATE cache_ops.cc page_copy.cc slot_plan.cc views.cc)
