#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace kvtier::test {

// What the process holds, sampled at moments when it should hold the same: heap, resident memory
// and descriptors.
class Footprint {
 public:
  // The fewest samples that Check can judge.
  static constexpr int kMinSamples = 4;

  void Sample();
  // The last sample.
  std::string ToString() const;
  // Fails if something stayed well above its peak of the run's first half throughout the last
  // quarter. So what fills up early or comes and goes passes, and a steady leak does not.
  absl::Status Check() const;

 private:
  std::array<std::vector<int64_t>, 3> samples_;
};

}  // namespace kvtier::test
