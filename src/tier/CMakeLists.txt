target_sources(kvtier PRIVATE page_index.cc)
