#include "index/eviction_policy.h"

#include "index/lru.h"

namespace kvtier::internal {

std::unique_ptr<Evictor> MakeEvictor(EvictionPolicy /*policy*/, int64_t capacity,
                                     int /*page_size*/) {
  return std::make_unique<LruEvictor>(capacity);
}

}  // namespace kvtier::internal
