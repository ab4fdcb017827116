#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/flags.h"
#include "common/quantity.h"
#include "kvtier/kv_cache.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {

// A fault to inject, which the model's check must then see.
struct Corruption {
  int64_t after_requests = 0;
  // Counts through the groups' host pools, their pages, and within a page through its planes.
  int64_t byte = 0;
};

struct Options {
  WorkloadOptions workload;
  std::string model;
  int64_t ranks = 1;
  int64_t page_size = 16;
  std::optional<DType> kv_dtype;
  std::optional<DType> state_dtype;

  std::string device = "auto";
  PoolSize device_size;
  PoolSize host_size;
  std::optional<int64_t> sequence_tokens;
  std::optional<EvictionPolicy> eviction;
  BackupPolicy backup = KvCacheOptions().backup;
  bool packed = false;
  // URLs, nearest first.
  std::vector<std::string> stores;
  int64_t concurrency = 8;
  std::optional<Corruption> corruption;

  std::vector<PoolSize> sweep;
  std::optional<int64_t> replicas;
  std::string plot;
  std::string timeline;
  bool json = false;
};

// Nothing if the flags asked for the help or the version, which has then been printed.
absl::StatusOr<std::optional<Options>> ParseOptions(Flags& flags);

// As the flags spell them.
const char* NameOf(EvictionPolicy policy);
const char* NameOf(BackupPolicy policy);
const char* NameOf(SessionForm form);

}  // namespace kvtier::tools::replay
