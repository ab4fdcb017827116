target_sources(kvtier PRIVATE entry_table.cc page_hasher.cc page_key.cc)
target_link_libraries(kvtier PRIVATE OpenSSL::Crypto)

target_sources(kvtier PRIVATE joint_evictor.cc learned_evictor.cc lru.cc reuse_model.cc
  use_history.cc)
