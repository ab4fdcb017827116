target_sources(kvtier PRIVATE page_store.cc)
