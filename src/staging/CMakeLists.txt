target_sources(kvtier PRIVATE staging_ring.cc table_ring.cc)
