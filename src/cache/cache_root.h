#pragma once

#include <memory>
#include <utility>

#include "cache/cache_state.h"
#include "cache/deferred_steps.h"

namespace kvtier::internal {

// What a KvCache points to. Its other handles point to the state alone.
class CacheRoot {
 public:
  explicit CacheRoot(std::shared_ptr<CacheState> state) : state_(std::move(state)) {}

  const std::shared_ptr<CacheState>& state() const { return state_; }
  const std::shared_ptr<DeferredSteps>& deferred_steps() const { return deferred_steps_; }

 private:
  const std::shared_ptr<CacheState> state_;
  const std::shared_ptr<DeferredSteps> deferred_steps_ = std::make_shared<DeferredSteps>();
};

}  // namespace kvtier::internal
