#pragma once

#include <string>
#include <utility>
#include <vector>

#include "doctor/system_files.h"

namespace kvtier::tools::doctor {

struct Finding {
  // A note is a limit that may be meant. A warning costs speed, or keeps something from working.
  enum Level { kOk, kNote, kWarning };

  std::string check;  // Its key in the JSON.
  Level level = kOk;
  std::string found;
  std::string advice;  // Every note and warning has some.
  // The numbers in `found`, for the JSON.
  std::vector<std::pair<std::string, double>> figures;
};

using Findings = std::vector<Finding>;

// The driver, each GPU, and its link, which this measures.
Findings CheckGpus(const SystemFiles& files);
// NUMA, huge pages, and the limits on memory.
Findings CheckMemory(const SystemFiles& files);
// The optional dependencies.
Findings CheckBuild();

}  // namespace kvtier::tools::doctor
