target_sources(kvtier PRIVATE
  chain.cc claim.cc fetch.cc host_tier.cc page_index.cc page_tier.cc spare_chains.cc
  store_fetcher.cc store_level.cc store_writer.cc write_queue.cc)
