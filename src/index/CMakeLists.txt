target_sources(kvtier PRIVATE page_key.cc)
target_link_libraries(kvtier PRIVATE OpenSSL::Crypto)

target_sources(kvtier PRIVATE eviction_policy.cc lru.cc)
