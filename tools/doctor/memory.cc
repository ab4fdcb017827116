#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/quantity.h"
#include "doctor/checks.h"
#include "kvtier/types.h"

namespace kvtier::tools::doctor {
namespace {

constexpr char kHugePages[] = "/sys/kernel/mm/transparent_hugepage/";
constexpr char kNodes[] = "/sys/devices/system/node/";
constexpr int kMadvCollapse = 25;  // Older headers lack MADV_COLLAPSE.

std::optional<int64_t> LimitOf(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

Finding CheckNuma(const SystemFiles& files) {
  std::vector<std::string> nodes;
  for (const std::string& name : files.List(kNodes)) {
    const int64_t bytes = files.Number(kNodes + name + "/meminfo", "MemTotal:").value_or(0) * kKiB;
    if (bytes > 0) nodes.push_back(absl::StrCat(name, " has ", FormatBytes(bytes)));
  }
  Finding numa{.check = "numa", .figures = {{"nodes", std::max<size_t>(nodes.size(), 1)}}};
  numa.found = nodes.size() > 1 ? absl::StrJoin(nodes, ", ") : "one node";
  if (nodes.size() < 2) return numa;
  numa.level = Finding::kNote;
  numa.advice =
      "A host pool lies on its GPU's node, so keep the pools of a node's GPUs within its memory. "
      "The "
      "server interleaves over all nodes; give it one if all its engines' GPUs are on that node.";
  const std::string status = files.Text("/proc/self/status");
  for (const absl::string_view line : absl::StrSplit(status, '\n')) {
    if (absl::string_view allowed = line; absl::ConsumePrefix(&allowed, "Mems_allowed_list:\t")) {
      absl::StrAppend(&numa.found, "; the cpuset allows nodes ", allowed);
    }
  }
  if (files.Number("/proc/sys/kernel/numa_balancing").value_or(0) != 0) {
    absl::StrAppend(&numa.found, "; automatic balancing is on");
    absl::StrAppend(&numa.advice, " Balancing cannot move pinned pages: set the sysctl ",
                    "kernel.numa_balancing to 0.");
  }
  return numa;
}

Finding CheckPrivateHugePages(const SystemFiles& files) {
  const char* check = "huge_pages";
  const std::string path = absl::StrCat(kHugePages, "enabled");
  const std::string setting = files.Choice(path);
  if (setting.empty()) {
    return {check, Finding::kWarning, "the kernel shows no transparent huge pages",
            "Host pools pin slowly. Use a kernel with CONFIG_TRANSPARENT_HUGEPAGE."};
  }
  if (setting == "never") {
    return {check, Finding::kWarning, "never",
            absl::StrCat("Host pools pin slowly. As root: echo madvise > ", path)};
  }
  if (prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0) == 1) {
    return {check, Finding::kWarning, setting + ", but turned off for this process",
            "Host pools pin slowly. Start the engine from a parent that does not set "
            "PR_SET_THP_DISABLE."};
  }
  return {check, Finding::kOk, setting};
}

// Makes one huge page of a memfd, as the server does. Returns 0, or an errno.
int TryCollapse(int64_t bytes) {
  if (LimitOf(RLIMIT_FSIZE).value_or(bytes) < bytes) return EFBIG;  // And no SIGXFSZ.
  const int file = memfd_create("kvtier-doctor", MFD_CLOEXEC);
  if (file < 0) return errno;
  const absl::Cleanup close_file = [&] { close(file); };
  void* room = mmap(nullptr, 2 * bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return errno;
  const absl::Cleanup unmap = [&] { munmap(room, 2 * bytes); };
  void* page = reinterpret_cast<void*>((reinterpret_cast<intptr_t>(room) / bytes + 1) * bytes);
  if (ftruncate(file, bytes) != 0 ||
      mmap(page, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
    return errno;
  }
  std::memset(page, 1, bytes);
  int tries = 3;
  while (madvise(page, bytes, kMadvCollapse) != 0) {
    if (errno != EAGAIN || --tries == 0) return errno;
  }
  return 0;
}

Finding CheckSharedHugePages(const SystemFiles& files) {
  const char* check = "shared_huge_pages";
  const std::string path = absl::StrCat(kHugePages, "shmem_enabled");
  const std::string setting = files.Choice(path);
  if (!setting.empty() && setting != "never" && setting != "deny") {
    return {check, Finding::kOk, setting};
  }
  const std::string shown = setting.empty() ? "no setting" : setting;
  const int64_t bytes = files.Number(absl::StrCat(kHugePages, "hpage_pmd_size")).value_or(0);
  const int error = setting == "deny" ? EINVAL : TryCollapse(std::clamp(bytes, 2 * kMiB, kGiB));
  if (error == 0) return {check, Finding::kOk, shown + ", but MADV_COLLAPSE makes them"};
  return {check, Finding::kWarning,
          absl::StrCat(shown, ", and MADV_COLLAPSE fails: ", std::strerror(error)),
          absl::StrCat("Workers map and pin the server's memory slowly. MADV_COLLAPSE needs Linux "
                       "6.1, and a setting other than deny. Or, as root: echo advise > ",
                       path)};
}

Finding CheckMachineMemory(const SystemFiles& files) {
  const std::optional<int64_t> total = files.Number("/proc/meminfo", "MemTotal:");
  if (!total) return {"memory", Finding::kWarning, "unknown", "Mount /proc."};
  const int64_t available = files.Number("/proc/meminfo", "MemAvailable:").value_or(*total);
  Finding memory{
      .check = "memory",
      .found =
          absl::StrCat(FormatBytes(available * kKiB), " available of ", FormatBytes(*total * kKiB)),
      .figures = {{"total_bytes", *total * kKiB}, {"available_bytes", available * kKiB}}};
  if (available < *total / 10) {
    memory.level = Finding::kNote;
    memory.advice = "A new host pool or server must fit in what is available.";
  }
  return memory;
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* throttle;  // Pinned memory past it all but stops the process.
  const char* usage;
  const char* prefix;  // Of the keys in memory.stat.
};
constexpr CgroupFiles kCgroupV1 = {"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", nullptr,
                                   "/memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kCgroupV2 = {"/sys/fs/cgroup", "/memory.max", "/memory.high",
                                   "/memory.current", ""};

// Of this process's cgroups and their ancestors, the one with the least room left.
Finding CheckCgroup(const SystemFiles& files) {
  Finding tightest{"cgroup", Finding::kOk, "no limit below the machine's memory"};
  const int64_t machine = files.Number("/proc/meminfo", "MemTotal:").value_or(kGiB * kKiB) * kKiB;
  int64_t least = machine;
  const std::string groups = files.Text("/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(groups, '\n')) {
    // id:controllers:path
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || (!fields[1].empty() && fields[1].find("memory") == std::string::npos))
      continue;
    const CgroupFiles& kind = fields[1].empty() ? kCgroupV2 : kCgroupV1;
    for (std::string group = fields[2] + "/"; group.find('/') != std::string::npos;) {
      group.resize(group.rfind('/'));
      const std::string folder = kind.mount + group;
      int64_t limit = files.Number(folder + kind.limit).value_or(machine);
      if (kind.throttle != nullptr) {
        limit = std::min(limit, files.Number(folder + kind.throttle).value_or(machine));
      }
      if (limit >= machine) continue;
      int64_t used = files.Number(folder + kind.usage).value_or(0);
      for (const char* cache : {"inactive_file", "active_file"}) {  // The kernel can reclaim these.
        used -= files.Number(folder + "/memory.stat", absl::StrCat(kind.prefix, cache)).value_or(0);
      }
      const int64_t available = limit - std::clamp<int64_t>(used, 0, std::max<int64_t>(limit, 0));
      if (available >= least) continue;
      least = available;
      tightest = {"cgroup",
                  Finding::kNote,
                  absl::StrCat(FormatBytes(available), " available of ", FormatBytes(limit), " in ",
                               folder),
                  "The host pools and servers in this group must fit together. For more, raise "
                  "docker's --memory, the pod's limit or systemd's MemoryMax and MemoryHigh.",
                  {{"limit_bytes", limit}, {"available_bytes", available}}};
    }
  }
  return tightest;
}

Finding CheckLimit(const char* check, int resource, Finding::Level level, const char* advice) {
  const std::optional<int64_t> limit = LimitOf(resource);
  if (!limit) return {check, Finding::kOk, "unlimited"};
  return {check, level, FormatBytes(*limit), advice, {{"limit_bytes", *limit}}};
}

}  // namespace

Findings CheckMemory(const SystemFiles& files) {
  return {CheckNuma(files), CheckPrivateHugePages(files), CheckSharedHugePages(files),
          CheckMachineMemory(files), CheckCgroup(files),
          // CUDA pins memory regardless of this one.
          CheckLimit("locked_memory", RLIMIT_MEMLOCK, Finding::kOk, ""),
          CheckLimit("address_space", RLIMIT_AS, Finding::kWarning,
                     "CUDA and the pools map far more than they use: ulimit -v unlimited."),
          CheckLimit("file_size", RLIMIT_FSIZE, Finding::kWarning,
                     "This caps the server's shared memory and a disk store's files: ulimit -f "
                     "unlimited.")};
}

}  // namespace kvtier::tools::doctor
