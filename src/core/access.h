#pragma once

#include <utility>

#include "kvtier/types.h"

namespace kvtier::internal {

// The library's way into the public handles, which name it as their friend.
struct Access {
  template <typename Handle>
  static const auto& Impl(const Handle& handle) {
    return handle.impl_;
  }

  template <typename Handle, typename... Args>
  static Handle Make(Args&&... args) {
    return Handle(std::forward<Args>(args)...);
  }
};

}  // namespace kvtier::internal
