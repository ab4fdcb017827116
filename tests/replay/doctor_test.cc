#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "kvtier/device.h"
#include "kvtier/stores.h"
#include "replay/program.h"
#include "storage/file_limit.h"
#include "storage/temp_directory.h"

namespace kvtier::test {
namespace {

using ::testing::HasSubstr;

constexpr char kHugePages[] = "sys/kernel/mm/transparent_hugepage/";

// The files of a sound machine with 64 GiB, for a test to change.
class Doctor : public ::testing::Test {
 protected:
  Doctor() {
    Write("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\n");
    Write(absl::StrCat(kHugePages, "enabled"), "always [madvise] never\n");
    Write(absl::StrCat(kHugePages, "shmem_enabled"), "always [advise] never deny\n");
  }

  void Write(const std::string& path, const std::string& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ / path).parent_path());
    WriteFile(root_ / path, text);
  }

  Outcome Run(const std::string& flags) {
    return RunKvtier("doctor " + flags, {"--root", root_.path()});
  }
  FlatJson Findings() { return FlatJson(Run("--json").out); }

 private:
  const TempDirectory root_;
};

TEST_F(Doctor, AgreesWithTheLibraryAndTheKernelAboutThisMachine) {
  const Outcome outcome = RunKvtier("doctor --json");
  EXPECT_EQ(outcome.exit_status, outcome.out.find("\"warning\"") != std::string::npos);
  const FlatJson findings(outcome.out);
  const std::vector<std::string> devices = Device::List();
  EXPECT_EQ(findings["gpus/count"], devices.size() - 1);
  for (size_t i = 1; i < devices.size(); ++i) {
    EXPECT_GT(findings[devices[i] + "_link/load_gb_per_s"], 0);
  }
  EXPECT_GT(findings["memory/available_bytes"], 0);

  // Both fail before they would connect.
  const auto is_built = [](const ValkeyStoreOptions& options) {
    return !absl::IsUnimplemented(OpenValkeyStore(options).status());
  };
  EXPECT_EQ(findings.Text("hiredis/level") == "ok", is_built({}));
  EXPECT_EQ(findings.Text("tls/level") == "ok",
            is_built({.servers = {"127.0.0.1"}, .tls = true, .ca_file = "/dev/null/absent"}));
}

TEST_F(Doctor, WarnsOfMissingHugePagesAndSaysWhatToDo) {
  const FlatJson sound = Findings();
  EXPECT_EQ(sound.Text("shared_huge_pages/level"), "ok");
  EXPECT_EQ(sound.Text("cgroup/level"), "ok");
  EXPECT_EQ(sound.Text("numa/level"), "ok");
  EXPECT_EQ(sound["memory/available_bytes"], 32 * kGiB);

  Write(absl::StrCat(kHugePages, "enabled"), "always madvise [never]\n");
  Write(absl::StrCat(kHugePages, "shmem_enabled"), "always advise never [deny]\n");
  const Outcome outcome = Run("");
  EXPECT_EQ(outcome.exit_status, 1);
  EXPECT_THAT(outcome.out,
              ::testing::ContainsRegex("warning +huge pages +never\n[^\n]*echo madvise"));
  EXPECT_THAT(outcome.out, ::testing::ContainsRegex("warning +shared huge pages +deny"));
}

TEST_F(Doctor, SeesWhatItsParentHasLimited) {
  Write(absl::StrCat(kHugePages, "shmem_enabled"), "always advise [never] deny\n");
  const int was_disabled = prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0);
  if (prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) != 0) GTEST_SKIP() << "no PR_SET_THP_DISABLE";
  const FlatJson findings = Findings();
  prctl(PR_SET_THP_DISABLE, was_disabled, 0, 0, 0);
  EXPECT_THAT(findings.Text("huge_pages/found"), HasSubstr("turned off for this process"));
  EXPECT_THAT(findings.Text("shared_huge_pages/found"), HasSubstr("MADV_COLLAPSE fails"));

  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  const rlimit none{0, locked.rlim_max};
  setrlimit(RLIMIT_MEMLOCK, &none);
  const FileLimit limit(1 << 20);
  const FlatJson limited = Findings();
  setrlimit(RLIMIT_MEMLOCK, &locked);
  EXPECT_EQ(limited["locked_memory/limit_bytes"], 0);
  EXPECT_EQ(limited.Text("locked_memory/level"), "ok");
  EXPECT_EQ(limited["file_size/limit_bytes"], 1 << 20);
  EXPECT_THAT(limited.Text("file_size/advice"), HasSubstr("ulimit -f"));
}

TEST_F(Doctor, NamesTheCgroupWithTheLeastRoom) {
  Write("proc/self/cgroup", "0::/pod/engine\n");
  Write("sys/fs/cgroup/pod/engine/memory.max", "max\n");
  Write("sys/fs/cgroup/pod/memory.max", "8000\n");
  Write("sys/fs/cgroup/pod/memory.current", "5000\n");
  Write("sys/fs/cgroup/pod/memory.stat", "anon 3500\ninactive_file 1000\nactive_file 500\n");
  Write("sys/fs/cgroup/memory.max", "9000\n");
  const FlatJson second = Findings();
  EXPECT_EQ(second["cgroup/limit_bytes"], 8000);
  EXPECT_EQ(second["cgroup/available_bytes"], 4500);
  Write("sys/fs/cgroup/pod/memory.high", "6000\n");
  EXPECT_EQ(Findings()["cgroup/available_bytes"], 2500);

  // In a container of the first version, its own group is at the mount's root.
  Write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/id\n");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n");
  EXPECT_EQ(Findings()["cgroup/available_bytes"], 2000);
}

TEST_F(Doctor, ListsTheNumaNodesThatHaveMemory) {
  Write("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal: 1048576 kB\n");
  Write("sys/devices/system/node/node1/meminfo", "Node 1 MemTotal: 2097152 kB\n");
  Write("sys/devices/system/node/node2/meminfo", "Node 2 MemTotal: 0 kB\n");
  Write("proc/sys/kernel/numa_balancing", "1\n");
  Write("proc/self/status", "Name:\tkvtier\nMems_allowed_list:\t1\n");
  const FlatJson findings = Findings();
  EXPECT_THAT(findings.Text("numa/found"), HasSubstr("the cpuset allows nodes 1"));
  EXPECT_EQ(findings["numa/nodes"], 2);
  EXPECT_THAT(findings.Text("numa/found"), HasSubstr("node0 has 1 GiB, node1 has 2 GiB"));
  EXPECT_THAT(findings.Text("numa/advice"), HasSubstr("numa_balancing"));
}

TEST_F(Doctor, NoGpuIsANoteButOneThatCannotBeUsedIsAWarning) {
  if (Device::List().size() > 1) GTEST_SKIP() << "this machine has a GPU";
  if (Findings().Text("driver/found") != "none") GTEST_SKIP() << "this machine has a driver";
  EXPECT_EQ(Findings().Text("gpus/level"), "note");
  Write("sys/bus/pci/devices/0000:17:00.0/vendor", "0x10de\n");
  Write("sys/bus/pci/devices/0000:17:00.0/class", "0x030200\n");
  const FlatJson findings = Findings();
  EXPECT_EQ(findings.Text("driver/level"), "warning");
  EXPECT_EQ(findings.Text("gpus/level"), "warning");
}

TEST_F(Doctor, RefusesARootWithoutProc) {
  const TempDirectory empty;
  EXPECT_TRUE(Refused(RunKvtier("doctor --root " + empty.path()), {"--root", "/proc"}));
}

}  // namespace
}  // namespace kvtier::test
