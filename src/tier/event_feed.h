#pragma once

#include <cstdint>
#include <deque>
#include <utility>

#include "kvtier/tier_stats.h"

namespace kvtier::internal {

// Keeps the newest events and counts the rest. Not thread-safe.
class EventFeed {
 public:
  explicit EventFeed(int64_t capacity) : capacity_(capacity) {}

  bool enabled() const { return capacity_ > 0; }

  void Add(const CacheEvent& event) {
    events_.push_back(event);
    if (std::ssize(events_) <= capacity_) return;
    events_.pop_front();
    ++lost_;
  }

  CacheEvents Take() {
    CacheEvents taken = {{events_.begin(), events_.end()}, std::exchange(lost_, 0)};
    events_.clear();
    return taken;
  }

 private:
  const int64_t capacity_;
  std::deque<CacheEvent> events_;
  int64_t lost_ = 0;
};

}  // namespace kvtier::internal
