#pragma once

#include <cstdint>
#include <string>
#include <vector>

// What bounds this process's memory. /proc and /sys are read under `root`.
namespace kvtier::internal {

struct MemoryLimit {
  std::string holder;  // for messages, after "the"
  int64_t total = 0;
  int64_t available = 0;  // free, or cache that the kernel can reclaim
  bool of_machine = false;
  // False for what each rank, or each socket's ranks, may have one of.
  bool holds_all_ranks = true;
  // In use by processes outside this container, whose pools the ledger may not list.
  int64_t used_elsewhere = 0;
};

// Those of the machine, of the cpuset's memory nodes, and of every cgroup above the process.
std::vector<MemoryLimit> ReadMemoryLimits(const std::string& root);

// The same for processes in one cgroup with the same memory nodes.
uint64_t ContainerId(const std::string& root);

}  // namespace kvtier::internal
