#include "kvtier/host_pool.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <thread>

#include "core/access.h"
#include "core/memory_budget.h"
#include "host_pool/host_pool_state.h"
#include "support/devices.h"
#include "support/faulty_device.h"

namespace kvtier::test {
namespace {

constexpr auto kExhausted = absl::StatusCode::kResourceExhausted;

// Pages of 1 KiB.
DevicePool TinyPool(const Device& device) {
  return Must(DevicePool::Create(
      device, Must(KvGeometry::Mha({.layers = 2, .kv_heads = 1, .head_dim = 8})), {.pages = 10}));
}

bool IsRegistered(const Device& device, const void* address) {
  return internal::Access::Impl(device)
      ->FindRegistration(static_cast<const std::byte*>(address))
      .has_value();
}

using HostPools = OnEachDevice;
KVTIER_TEST_ON_EACH_DEVICE(HostPools);

TEST_P(HostPools, EachLayoutIsTheArrayThatItsNameStandsFor) {
  constexpr int kL = 3, kG = 5, kP = 4, kRow = 16;
  const KvGeometry geometry =
      Must(KvGeometry::Mha({.layers = kL, .kv_heads = 1, .head_dim = 8, .page_size = kP}));
  const DevicePool device_pool = Must(DevicePool::Create(device(), geometry, {.pages = 1}));
  static union {
    std::byte page_major[kG][kL][2][kP][kRow];
    std::byte layer_first[2][kL][kG * kP][kRow];
    std::byte page_first[2][kG * kP][kL][kRow];
    std::byte page_first_direct[2][kG][kL][kP][kRow];
  } memory;
  const auto planes = [&](HostLayout layout) {
    const HostPool pool = Must(HostPool::Borrow(device_pool, layout, &memory, kG));
    EXPECT_EQ(pool.layout(), layout);
    return std::vector(pool.planes().begin(), pool.planes().end());
  };
  const auto page_major = planes(HostLayout::kPageMajor);
  const auto layer_first = planes(HostLayout::kLayerFirst);
  const auto page_first = planes(HostLayout::kPageFirst);
  const auto direct = planes(HostLayout::kPageFirstDirect);
  for (int plane = 0; plane < 2 * kL; ++plane) {
    for (int slot = 0; slot < kG * kP; ++slot) {
      const int l = plane / 2, kv = plane % 2, g = slot / kP, t = slot % kP;
      EXPECT_EQ(page_major[plane].At(g, t), memory.page_major[g][l][kv][t]);
      EXPECT_EQ(layer_first[plane].At(g, t), memory.layer_first[kv][l][slot]);
      EXPECT_EQ(page_first[plane].At(g, t), memory.page_first[kv][slot][l]);
      EXPECT_EQ(direct[plane].At(g, t), memory.page_first_direct[kv][g][l][t]);
    }
  }
}

TEST_P(HostPools, TheSizeIsARatioBytesOrPages) {
  const DevicePool device_pool = TinyPool(device());
  const auto create = [&](const HostPoolOptions& options) {
    return HostPool::Create(device_pool, options);
  };
  EXPECT_EQ(Must(create({.ratio = 2.3})).pages(), 23);
  EXPECT_EQ(Must(create({.bytes = 5000})).bytes(), 4096);
  EXPECT_EQ(Must(create({.pages = 7})).free_pages(), 7);
  EXPECT_TRUE(IsInvalid(create({}), {"exactly one"}));
  EXPECT_TRUE(IsInvalid(create({.ratio = 1, .pages = 1}), {"exactly one"}));
  for (double ratio : {-1.0, 0.01, 1e300, std::nan("")})
    EXPECT_TRUE(IsInvalid(create({.ratio = ratio}), {"ratio is"}));
  EXPECT_TRUE(IsInvalid(create({.bytes = 1023}), {"bytes is 1023"}));
  EXPECT_TRUE(IsInvalid(create({.pages = int64_t{1} << 62}), {"pages is"}));
  EXPECT_TRUE(IsInvalid(create({.pages = 1, .ranks_on_machine = 0}), {"ranks_on_machine is 0"}));
  EXPECT_TRUE(Fails(create({.bytes = 100 * kGiB, .ranks_on_machine = 1024}), kExhausted,
                    {"102400.00 GiB"}));
}

TEST_P(HostPools, LargePagesArePaddedForDisksWithinTheBudget) {
  const KvGeometry geometry = Must(KvGeometry::Mla({.layers = 61, .page_size = 1}));
  const HostPool pool = Must(HostPool::Create(
      Must(DevicePool::Create(device(), geometry, {.pages = 1})), {.bytes = kMiB}));
  EXPECT_EQ(pool.planes()[0].page_stride, 73728);
  EXPECT_EQ(reinterpret_cast<uintptr_t>(pool.planes()[0].base) % 4096, 0);
  EXPECT_EQ(pool.pages(), 14);
  EXPECT_EQ(pool.bytes(), 14 * 73728);
}

TEST_P(HostPools, PinningGoesInPiecesThatTheDriverAcceptsAndIsUndoneOnFailure) {
  const FaultyDevice faulty(device());
  const DevicePool device_pool = TinyPool(faulty.device());
  int64_t pinned = 0;
  int64_t most_pinned = 0;
  int64_t driver_limit = kGiB;
  faulty.SetHook([&](const CallInfo& call) {
    if (call.call == Call::kUnregister) pinned -= call.bytes;
    if (call.call != Call::kRegister) return absl::OkStatus();
    if (call.bytes > 64 * kMiB || pinned >= driver_limit) return InjectedError();
    most_pinned = pinned += call.bytes;
    return absl::OkStatus();
  });
  EXPECT_OK(HostPool::Create(device_pool, {.bytes = 256 * kMiB}));
  EXPECT_EQ(most_pinned, 256 * kMiB);
  EXPECT_EQ(pinned, 0);

  driver_limit = 128 * kMiB;
  EXPECT_TRUE(Fails(HostPool::Create(device_pool, {.bytes = 256 * kMiB}),
                    absl::StatusCode::kInternal, {"cannot pin", "injected fault"}));
  EXPECT_EQ(most_pinned, 128 * kMiB);
  EXPECT_EQ(pinned, 0);
  faulty.SetHook(nullptr);
  EXPECT_OK(device().Synchronize());
}

TEST_P(HostPools, MemoryThatTheEnginePinnedIsLeftAsItIs) {
  const DevicePool device_pool = TinyPool(device());
  const std::unique_ptr<std::byte, void (*)(void*)> memory(
      static_cast<std::byte*>(std::aligned_alloc(4096, 64 * kKiB)), std::free);
  std::byte* base = memory.get();
  internal::Backend& backend = *internal::Access::Impl(device());
  const internal::AddressRange middle = {base + 16 * kKiB, base + 32 * kKiB};
  ASSERT_OK(backend.Register(middle));
  {
    const HostPool pool = Must(HostPool::Borrow(device_pool, HostLayout::kPageMajor, base, 64));
    EXPECT_THAT(internal::StateOf(pool).pinning.ends,
                ::testing::ElementsAre(middle.begin, middle.end, base + 64 * kKiB));
  }
  EXPECT_FALSE(IsRegistered(device(), base));
  EXPECT_TRUE(IsRegistered(device(), middle.begin));
  backend.Unregister(middle);
}

TEST_P(HostPools, MemoryThatTwoPoolsBorrowStaysPinnedUntilBothAreGone) {
  const DevicePool device_pool = TinyPool(device());
  Bytes memory(8 * kKiB);
  std::optional<HostPool> first =
      Must(HostPool::Borrow(device_pool, HostLayout::kPageMajor, memory.data(), 8));
  std::optional<HostPool> second =
      Must(HostPool::Borrow(device_pool, HostLayout::kLayerFirst, memory.data(), 8));
  first.reset();
  EXPECT_TRUE(IsRegistered(device(), memory.data()));
  second.reset();
  EXPECT_FALSE(IsRegistered(device(), memory.data()));
}

// A machine with 512 GiB free, as files.
class Budget : public ::testing::Test {
 protected:
  Budget() {
    Write("/proc/meminfo", "MemTotal: 629145600 kB\nMemFree: 1 kB\nMemAvailable: 536870912 kB");
  }
  ~Budget() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& path, const absl::AlphaNum& text) {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text.Piece() << "\n";
  }
  absl::Status Check(int64_t gib, int ranks) {
    return internal::GrantPoolMemory(gib * kGiB, ranks, root_).status();
  }
  internal::MemoryGrant Start(int64_t gib, int ranks) {
    return Must(internal::GrantPoolMemory(gib * kGiB, ranks, root_));
  }
  // A machine on which processes can see each other's pools.
  void SetMachine(int64_t available_gib, int64_t total_gib = 2048) {
    Write("/proc/meminfo", absl::StrCat("MemTotal: ", total_gib << 20,
                                        " kB\nMemAvailable: ", available_gib << 20, " kB"));
    std::filesystem::create_directories(root_ + "/dev/shm");
  }

  const std::string root_ = absl::StrCat(::testing::TempDir(), "kvtier-budget-", getpid());
  const std::string ledger_ = absl::StrCat(root_, "/dev/shm/kvtier-pools-1-", geteuid());
};

TEST_F(Budget, RanksThatCannotAllFitAreRefusedWhicheverStartsFirst) {
  Write("/proc/self/cgroup", "0::/pod/rank");
  Write("/sys/fs/cgroup/pod/rank/memory.max", "max");
  Write("/sys/fs/cgroup/pod/memory.max", 32 * kGiB);
  for (int started = 0; started < 4; ++started) {
    Write("/sys/fs/cgroup/pod/memory.current", (1 + 6 * started) * kGiB);
    EXPECT_TRUE(Fails(Check(12, 4), kExhausted,
                      {"4 host pools of 12.00 GiB", "48.00 GiB", "container has 32.00 GiB"}));
    EXPECT_OK(Check(6, 4));
  }
  const FaultyDevice faulty(FreshCpuDevice());
  const DevicePool device_pool = TinyPool(faulty.device());
  faulty.FailAfter(0);
  EXPECT_TRUE(Fails(
      internal::CreateHostPool(device_pool, {.bytes = 12 * kGiB, .ranks_on_machine = 4}, {root_}),
      kExhausted, {"48.00 GiB"}));
}

TEST_F(Budget, AContainersFileCacheCountsAsAvailable) {
  Write("/proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc");
  Write("/sys/fs/cgroup/memory/memory.limit_in_bytes", 32 * kGiB);
  Write("/sys/fs/cgroup/memory/memory.usage_in_bytes", 30 * kGiB);
  Write("/sys/fs/cgroup/memory/memory.stat",
        absl::StrCat("cache 1\ntotal_inactive_file ", 10 * kGiB));
  EXPECT_OK(Check(12, 1));
  EXPECT_TRUE(Fails(Check(13, 1), kExhausted, {"13.00 GiB", "12.00 GiB available of 32.00 GiB"}));
}

TEST_F(Budget, TheFirstRankIsRefusedIfAllDoNotFitInWhatIsAvailable) {
  for (const int total : {1024, 2048}) {
    SetMachine(800, total);
    EXPECT_TRUE(Fails(Check(120, 8), kExhausted,
                      {"8 host pools of 120.00 GiB need 960.00 GiB", "800.00 GiB available"}));
    EXPECT_OK(Check(100, 8));
  }
}

TEST_F(Budget, RanksThatJustFitPassHoweverFarTheOthersHaveGot) {
  for (const int filled : {0, 37, 100}) {
    std::vector<internal::MemoryGrant> ranks;
    for (int rank = 0; rank < 8; ++rank) {
      SetMachine(800 - rank * filled);
      EXPECT_TRUE(Fails(Check(101, 8), kExhausted));
      ranks.emplace_back(Start(100, 8)).NoteFilled(filled * kGiB);
    }
  }
}

TEST_F(Budget, ALargerRankNeedsRoomOnlyForThoseStillToCome) {
  SetMachine(500);
  const internal::MemoryGrant ranks[] = {Start(100, 4), Start(100, 4)};
  for (const internal::MemoryGrant& rank : ranks) rank.NoteFilled(100 * kGiB);
  SetMachine(300);
  EXPECT_OK(Check(150, 4));
  EXPECT_TRUE(Fails(Check(151, 4), kExhausted, {"302.00 GiB of it still to come"}));
}

TEST_F(Budget, RanksInOtherContainersMayHaveTheirMemoryAlready) {
  SetMachine(0);
  Write("/proc/meminfo", absl::StrCat("MemTotal: ", 1024 << 20, " kB\nMemAvailable: ", 200 << 20,
                                      " kB\nAnonPages: ", 610 << 20, " kB"));
  for (const auto& [stat, key] : {std::pair("/sys/fs/cgroup/memory.stat", "anon "),
                                  std::pair("/sys/fs/cgroup/memory/memory.stat", "total_rss ")}) {
    EXPECT_TRUE(Fails(Check(100, 8), kExhausted));  // in no container
    Write(stat, absl::StrCat(key, 10 * kGiB));
    EXPECT_OK(Check(100, 8));
    EXPECT_TRUE(Fails(Check(101, 8), kExhausted));
    std::filesystem::remove(root_ + stat);
  }
}

TEST_F(Budget, RanksMayEachHaveTheirOwnMemoryNodesAndMemoryHigh) {
  SetMachine(1000, 1024);
  Write("/sys/devices/system/node/node0/meminfo",
        absl::StrCat("Node 0 MemTotal: ", 512 << 20, " kB\nNode 0 MemFree: ", 450 << 20, " kB"));
  Write("/proc/self/status", "Mems_allowed_list:\t0");
  {
    const internal::MemoryGrant on_node[] = {Start(100, 8), Start(100, 8), Start(100, 8),
                                             Start(100, 8)};
    EXPECT_TRUE(Fails(Check(100, 8), kExhausted, {"nodes 0) has 50.00 GiB available"}));
  }
  Write("/proc/self/cgroup", "0::/rank");
  Write("/sys/fs/cgroup/rank/memory.high", 110 * kGiB);
  EXPECT_OK(Check(100, 8));
  Write("/sys/fs/cgroup/rank/memory.max", 900 * kGiB);  // A container holds all its ranks.
  EXPECT_TRUE(Fails(Check(100, 8), kExhausted, {"8 host pools", "memory.high has 110.00 GiB"}));
}

TEST_F(Budget, TheLastRankStartsWhateverHasBecomeOfTheLedger) {
  const std::function<void()> mishaps[] = {
      [&] { std::filesystem::remove(ledger_); },
      [&] { std::filesystem::resize_file(ledger_, 0); },
      [&] { std::filesystem::resize_file(ledger_, 1024 * kGiB); },
      [&] { std::ofstream(ledger_) << std::string(4096, '\xff'); },
      [&] { std::ofstream(ledger_) << std::string(2048, 'z') << "text"; },
  };
  for (const auto& mishap : mishaps) {
    SetMachine(200);
    {
      const internal::MemoryGrant first = Start(100, 2);
      first.NoteFilled(100 * kGiB);
      SetMachine(100);
      mishap();
      EXPECT_OK(Check(100, 2));
      EXPECT_TRUE(Fails(Check(101, 2), kExhausted));
    }
    EXPECT_TRUE(Fails(Check(100, 2), kExhausted, {"2 host pools"}));
  }
}

TEST_F(Budget, ARankThatCouldNotUseTheLedgerMayHaveItsMemoryAlready) {
  SetMachine(200);
  std::filesystem::create_directory(ledger_);
  const internal::MemoryGrant first = Start(100, 2);
  std::filesystem::remove(ledger_);
  SetMachine(100);
  EXPECT_OK(Check(100, 2));
  EXPECT_TRUE(Fails(Check(50, 3), kExhausted, {"3 host pools"}));
}

TEST_F(Budget, APoolTellsLaterRanksOfItsMemoryWhileItLives) {
  SetMachine(1);
  const DevicePool device_pool = TinyPool(FreshCpuDevice());
  const auto create = [&] {
    return internal::CreateHostPool(device_pool, {.bytes = kMiB, .ranks_on_machine = 2}, {root_});
  };
  std::optional<HostPool> first = Must(create());
  Write("/proc/meminfo", "MemTotal: 8192 kB\nMemAvailable: 1024 kB");
  EXPECT_OK(create().status());
  first.reset();
  EXPECT_TRUE(Fails(create(), kExhausted, {"2 host pools"}));
}

TEST_F(Budget, OfReplicasThatStartAtOnceOnlyThoseThatFitPass) {
  SetMachine(800);
  std::vector<absl::StatusOr<internal::MemoryGrant>> grants(8);
  {
    std::vector<std::jthread> replicas;
    replicas.reserve(grants.size());
    for (auto& grant : grants) {
      replicas.emplace_back([&] { grant = internal::GrantPoolMemory(120 * kGiB, 1, root_); });
    }
  }
  EXPECT_EQ(std::ranges::count_if(grants, [](const auto& grant) { return grant.ok(); }), 6);
  EXPECT_TRUE(Fails(Check(120, 1), kExhausted,
                    {"80.00 GiB available", "720.00 GiB for pools that are starting"}));
}

TEST_F(Budget, APoolOfAKilledProcessCountsNoLonger) {
  SetMachine(800);
  const pid_t child = fork();
  if (child == 0) {
    const auto grant = internal::GrantPoolMemory(700 * kGiB, 1, root_);
    raise(SIGSTOP);
    _exit(0);
  }
  ASSERT_EQ(waitpid(child, nullptr, WUNTRACED), child);
  EXPECT_TRUE(Fails(Check(700, 1), kExhausted));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  EXPECT_OK(Check(700, 1));
}

TEST_F(Budget, APoolThatStartsInAnotherContainerCountsOnlyAgainstTheMachine) {
  SetMachine(800);
  Write("/sys/fs/cgroup/a/memory.max", 500 * kGiB);
  Write("/sys/fs/cgroup/b/memory.max", 500 * kGiB);
  Write("/proc/self/cgroup", "0::/a");
  const internal::MemoryGrant starting = Start(400, 1);
  EXPECT_TRUE(Fails(Check(400, 1), kExhausted, {"container has 100.00 GiB"}));
  Write("/proc/self/cgroup", "0::/b");
  EXPECT_OK(Check(400, 1));
  EXPECT_TRUE(Fails(Check(401, 1), kExhausted, {"machine has 400.00 GiB"}));
}

TEST_F(Budget, MemoryHighIsALimitToo) {
  Write("/proc/self/cgroup", "0::/slice/unit");
  Write("/sys/fs/cgroup/slice/unit/memory.high", "max");
  Write("/sys/fs/cgroup/slice/memory.max", "max");
  Write("/sys/fs/cgroup/slice/memory.high", 16 * kGiB);
  Write("/sys/fs/cgroup/slice/memory.current", 4 * kGiB);
  EXPECT_OK(Check(12, 1));
  EXPECT_TRUE(Fails(Check(13, 1), kExhausted, {"memory.high has 12.00 GiB available of 16.00"}));
}

TEST_F(Budget, OnlyTheCpusetsMemoryNodesCount) {
  for (int node = 0; node < 4; ++node) {
    std::string text;
    for (const auto& [key, gib] : {std::pair("MemTotal", 150), std::pair("MemFree", 70),
                                   std::pair("Inactive(file)", 30), std::pair("Shmem", 9)}) {
      absl::StrAppend(&text, "Node ", node, " ", key, ":   ", gib << 20, " kB\n");
    }
    Write(absl::StrCat("/sys/devices/system/node/node", node, "/meminfo"), text);
  }
  Write("/proc/self/status", "Name:\tengine\nMems_allowed:\t0b\nMems_allowed_list:\t0-1,3");
  EXPECT_OK(Check(300, 1));
  EXPECT_TRUE(Fails(Check(301, 1), kExhausted, {"nodes 0-1,3) has 300.00 GiB available of 450"}));
  Write("/proc/self/status", "Mems_allowed_list:\t0-3");
  EXPECT_OK(Check(512, 1));
}

TEST_F(Budget, WithoutAContainerTheMachineDecides) {
  EXPECT_OK(Check(512, 1));
  EXPECT_TRUE(Fails(Check(513, 1), kExhausted, {"machine has 512.00 GiB available"}));
}

}  // namespace
}  // namespace kvtier::test
