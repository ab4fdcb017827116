#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace kvtier::tools::replay {

// A line on standard error that rewrites itself, if that is a terminal. Erased when dropped.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // Cheap to call often. `fraction` is negative if unknown.
  void Update(double fraction, int64_t requests);

 private:
  bool on_terminal_;
  absl::Time start_;
  absl::Time next_draw_;
};

}  // namespace kvtier::tools::replay
