#pragma once

#include <functional>

#include "absl/time/time.h"
#include "kvtier/device.h"

namespace kvtier::test {

// Holds up a stream until it is released or destroyed, or the timeout has passed. Declare it after
// the pools, buffers and engines, whose destructors wait for the device. On a GPU it is a host
// callback, and those run one at a time: release several holds in the order of their making.
class Hold {
 public:
  Hold(const Device& device, Stream stream, absl::Duration timeout = absl::Seconds(10));
  ~Hold() { Release(); }
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

  void Release();

 private:
  std::function<void()> release_;
};

}  // namespace kvtier::test
