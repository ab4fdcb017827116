#include "core/memory_limits.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* throttle;  // past it, a process whose memory cannot be reclaimed all but stops
  const char* usage;
  const char* inactive_cache;  // keys in memory.stat: file pages, which the kernel can reclaim
  const char* active_cache;
  const char* anonymous;
};
constexpr CgroupFiles kCgroupV1 = {
    "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", nullptr,    "/memory.usage_in_bytes",
    "total_inactive_file",   "total_active_file",      "total_rss"};
constexpr CgroupFiles kCgroupV2 = {
    "/sys/fs/cgroup", "/memory.max", "/memory.high", "/memory.current",
    "inactive_file",  "active_file", "anon"};

// The word after `key`, or the file's first word if there is no key. Empty if there is none.
std::string ReadWord(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  return file >> word ? word : "";
}

std::optional<int64_t> ReadNumber(const std::string& path, const std::string& key = "") {
  int64_t number = 0;
  if (!absl::SimpleAtoi(ReadWord(path, key), &number)) return std::nullopt;
  return number;
}

// A container often sees its own cgroup at the mount's root, so every ancestor is tried.
void AddCgroupLimits(const std::string& root, const CgroupFiles& files, std::string group,
                     std::vector<MemoryLimit>& limits) {
  while (true) {
    const std::string folder = absl::StrCat(root, files.mount, group);
    const auto add = [&](const char* holder, const char* file, bool holds_all_ranks) {
      const std::optional<int64_t> total = ReadNumber(folder + file);
      if (!total) return false;
      const std::string stat = folder + "/memory.stat";
      const int64_t used = ReadNumber(folder + files.usage).value_or(0) -
                           ReadNumber(stat, files.inactive_cache).value_or(0) -
                           ReadNumber(stat, files.active_cache).value_or(0);
      limits.push_back({.holder = holder,
                        .total = *total,
                        .available = *total - std::max<int64_t>(used, 0),
                        .holds_all_ranks = holds_all_ranks});
      return true;
    };
    const bool is_container = add("container", files.limit, /*holds_all_ranks=*/true);
    if (files.throttle != nullptr) add("container's memory.high", files.throttle, is_container);
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return;
    group.resize(slash);
  }
}

// Such as "0-1,3".
std::string AllowedNodes(const std::string& root) {
  return ReadWord(root + "/proc/self/status", "Mems_allowed_list:");
}

// Only where the cpuset leaves out memory: for the whole machine, MemAvailable knows better.
void AddCpusetLimit(const std::string& root, int64_t machine_bytes,
                    std::vector<MemoryLimit>& limits) {
  const std::string nodes = AllowedNodes(root);
  MemoryLimit limit = {.holder = absl::StrCat("cpuset (memory nodes ", nodes, ")"),
                       .holds_all_ranks = false};
  for (const absl::string_view range : absl::StrSplit(nodes, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(range, '-');
    int first = 0;
    int last = 0;
    if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last)) return;
    for (int node = first; node <= last; ++node) {
      const std::string path =
          absl::StrCat(root, "/sys/devices/system/node/node", node, "/meminfo");
      limit.total += ReadNumber(path, "MemTotal:").value_or(0) * kKiB;
      for (const char* key : {"MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"}) {
        limit.available += ReadNumber(path, key).value_or(0) * kKiB;
      }
    }
  }
  if (limit.total > 0 && limit.total < machine_bytes) limits.push_back(std::move(limit));
}

// Host pools are anonymous memory. Outside a container, the mount's root is the whole machine.
int64_t AnonymousBytesOutsideContainer(const std::string& root) {
  const int64_t on_machine = ReadNumber(root + "/proc/meminfo", "AnonPages:").value_or(0) * kKiB;
  for (const CgroupFiles& files : {kCgroupV2, kCgroupV1}) {
    if (const auto inside = ReadNumber(root + files.mount + "/memory.stat", files.anonymous)) {
      return std::max<int64_t>(on_machine - *inside, 0);
    }
  }
  return 0;
}

}  // namespace

std::vector<MemoryLimit> ReadMemoryLimits(const std::string& root) {
  std::vector<MemoryLimit> limits;
  const std::string meminfo = root + "/proc/meminfo";
  if (const std::optional<int64_t> total = ReadNumber(meminfo, "MemTotal:")) {
    limits.push_back({.holder = "machine",
                      .total = *total * kKiB,
                      .available = ReadNumber(meminfo, "MemAvailable:").value_or(*total) * kKiB,
                      .of_machine = true,
                      .used_elsewhere = AnonymousBytesOutsideContainer(root)});
    AddCpusetLimit(root, *total * kKiB, limits);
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

uint64_t ContainerId(const std::string& root) {
  // Two containers may both call their cgroup "/", but have different folders mounted for it.
  std::ostringstream identity;
  identity << AllowedNodes(root);
  for (const char* mount : {kCgroupV1.mount, kCgroupV2.mount}) {
    if (struct stat folder = {}; stat((root + mount).c_str(), &folder) == 0) {
      identity << ' ' << folder.st_ino;
    }
  }
  identity << std::ifstream(root + "/proc/self/cgroup").rdbuf();
  return std::hash<std::string>()(identity.str());
}

}  // namespace kvtier::internal
