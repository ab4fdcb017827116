#include "index/eviction_policy.h"

#include "index/learned_evictor.h"
#include "index/lru.h"

namespace kvtier::internal {

std::unique_ptr<Evictor> MakeEvictor(EvictionPolicy policy, int64_t capacity, int /*page_size*/) {
  if (policy == EvictionPolicy::kLru) return std::make_unique<LruEvictor>(capacity);
  return std::make_unique<LearnedEvictor>(capacity);
}

}  // namespace kvtier::internal
