#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/page_index.h"
#include "replay/model.h"
#include "replay/options.h"

namespace kvtier::tools::replay {

// Which pool serves a request: the only one, or that of one replica among several.
enum class Routing { kShared, kRoundRobin, kSticky };

const char* NameOf(Routing routing);

struct SweepResult {
  struct Curve {
    EvictionPolicy policy;
    Routing routing;
    // One for each of `host_pages`.
    std::vector<int64_t> hit_tokens;
  };

  std::string workload;
  WorkloadNotes notes{};
  int64_t sequence_tokens = 0;
  int64_t requests = 0;
  int64_t input_tokens = 0;
  // Both are 0 without --replicas.
  int64_t replicas = 0;
  int64_t conversations = 0;
  // Of all pools together. Ascending, and each once.
  std::vector<int64_t> host_pages;
  // For each of those, the shared pool's in each layer group.
  std::vector<std::vector<int64_t>> group_pages;
  // By policy, and then by routing.
  std::vector<Curve> curves;

  double HitRatio(const Curve& curve, size_t size) const {
    return static_cast<double>(curve.hit_tokens[size]) / input_tokens;
  }
};

// Plays the workload, one request at a time, through a SweepPool for each host size, policy and
// replica.
absl::StatusOr<SweepResult> Sweep(const Options& options, const Model& model);

}  // namespace kvtier::tools::replay
