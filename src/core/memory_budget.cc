#include "core/memory_budget.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "core/status.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

struct Limit {
  const char* holder;
  int64_t total;
  int64_t available;
};

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* inactive_cache;  // keys in memory.stat: file pages, which the kernel can reclaim
  const char* active_cache;
};
constexpr CgroupFiles kCgroupV1 = {"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                                   "/memory.usage_in_bytes", "total_inactive_file",
                                   "total_active_file"};
constexpr CgroupFiles kCgroupV2 = {"/sys/fs/cgroup", "/memory.max", "/memory.current",
                                   "inactive_file", "active_file"};

// The number after `key` at the start of a line, or the file's first word if there is no key.
std::optional<int64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    if (std::string first; !key.empty() && (!(words >> first) || first != key)) continue;
    if (int64_t number = 0; words >> number) return number;
  }
  return std::nullopt;
}

// A container often sees its own cgroup at the mount's root, so every ancestor is tried.
void AddCgroupLimits(const std::string& root, const CgroupFiles& files, std::string group,
                     std::vector<Limit>& limits) {
  while (true) {
    const std::string folder = absl::StrCat(root, files.mount, group);
    if (const std::optional<int64_t> total = ReadNumber(folder + files.limit)) {
      const std::string stat = folder + "/memory.stat";
      const int64_t used = ReadNumber(folder + files.usage).value_or(0) -
                           ReadNumber(stat, files.inactive_cache).value_or(0) -
                           ReadNumber(stat, files.active_cache).value_or(0);
      limits.push_back({"container", *total, *total - std::max<int64_t>(used, 0)});
    }
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return;
    group.resize(slash);
  }
}

std::vector<Limit> ReadLimits(const std::string& root) {
  std::vector<Limit> limits;
  const std::string meminfo = root + "/proc/meminfo";
  if (const std::optional<int64_t> total = ReadNumber(meminfo, "MemTotal:")) {
    limits.push_back(
        {"machine", *total * kKiB, ReadNumber(meminfo, "MemAvailable:").value_or(*total) * kKiB});
  }
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // id:controllers:path
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) AddCgroupLimits(root, kCgroupV2, fields[2], limits);
    if (fields[1].find("memory") != std::string::npos)
      AddCgroupLimits(root, kCgroupV1, fields[2], limits);
  }
  return limits;
}

std::string InGiB(double bytes) { return absl::StrFormat("%.2f GiB", bytes / kGiB); }

absl::Status Lacks(absl::string_view what, int64_t bytes, const Limit& limit) {
  return absl::ResourceExhaustedError(absl::StrCat(what, " needs ", InGiB(bytes), ", but the ",
                                                   limit.holder, " has ", InGiB(limit.available),
                                                   " available of ", InGiB(limit.total)));
}

}  // namespace

absl::Status CheckMemoryBudget(int64_t bytes, int ranks, const std::string& root) {
  for (const Limit& limit : ReadLimits(root)) {
    if (ranks > 1 && bytes > limit.total / ranks) {
      return absl::ResourceExhaustedError(
          absl::StrCat(ranks, " host pools of ", InGiB(bytes), " need ",
                       InGiB(static_cast<double>(bytes) * ranks), ", but the ", limit.holder,
                       " has ", InGiB(limit.total)));
    }
    if (bytes > limit.available) return Lacks("the host pool", bytes, limit);
  }
  return absl::OkStatus();
}

absl::Status AwaitMemory(absl::string_view what, int64_t bytes, absl::Duration patience) {
  constexpr absl::Duration kBetweenLooks = absl::Milliseconds(20);
  for (const absl::Time end = absl::Now() + patience;; absl::SleepFor(kBetweenLooks)) {
    const std::vector<Limit> limits = ReadLimits("");
    const auto tightest = std::ranges::min_element(limits, {}, &Limit::available);
    if (tightest == limits.end() || bytes <= tightest->available) return absl::OkStatus();
    if (bytes > tightest->total || absl::Now() >= end) return Lacks(what, bytes, *tightest);
  }
}

}  // namespace kvtier::internal
