target_sources(kvtier PRIVATE device_pool.cc)
