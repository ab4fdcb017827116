// Each check of the stress command fails when it should.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <sstream>

#include "stress/footprint.h"
#include "stress/stress.h"
#include "support/devices.h"

namespace kvtier::test {
namespace {

using Code = absl::StatusCode;

absl::Status RunBriefly(StressOptions options) {
  options.users = 1;
  options.valkey = false;
  std::ostringstream progress;
  return RunStress(FreshCpuDevice(), options, progress);
}

TEST(StressChecks, AWrongByteFails) {
  const auto flip_last_bit = [](absl::Span<std::byte> page) {
    page.back() ^= std::byte{1};
    return absl::OkStatus();
  };
  EXPECT_TRUE(Fails(RunBriefly({.turns = 300, .on_fetch = flip_last_bit}), Code::kDataLoss,
                    {"a wrong byte"}));
}

TEST(StressChecks, ALeakedPageFailsInARunningCacheAndInAClosedOne) {
  for (const bool when_closing : {false, true}) {
    const auto leak = [&](const KvCache& cache, bool closing) {
      if (closing == when_closing) Must(cache.host_pool().Allocate(1, Stream()));
    };
    EXPECT_TRUE(Fails(RunBriefly({.turns = 1, .after_round = leak}), Code::kInternal,
                      {"round 1", "a leaked page", when_closing ? "closed" : "evictable"}));
  }
}

TEST(StressChecks, GrowthInMemoryFails) {
  std::vector<std::string> kept;
  const auto grow = [&](const KvCache& /*cache*/, bool /*closing*/) { kept.emplace_back(kMiB, 1); };
  EXPECT_TRUE(Fails(RunBriefly({.turns = 1, .after_round = grow}), Code::kInternal,
                    {"growth in memory", "heap"}));
}

TEST(StressChecks, MappingsAndDescriptorsCountAsGrowthOnlyIfTheyStay) {
  constexpr int64_t kBytes = 448 * kMiB;
  Footprint steady;
  Footprint growing;
  for (int i = 0; i < 7; ++i) steady.Sample(), growing.Sample();
  void* mapping = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  std::vector<int> descriptors(40);
  for (int& fd : descriptors) fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
  steady.Sample(), growing.Sample(), growing.Sample();
  munmap(mapping, kBytes);
  for (const int fd : descriptors) close(fd);
  steady.Sample();
  EXPECT_OK(steady.Check());
  EXPECT_TRUE(Fails(growing.Check(), Code::kInternal, {"resident", "descriptors"}));
}

TEST(StressChecks, ATierWithoutAHitFails) {
  const auto lose = [](absl::Span<std::byte> /*page*/) { return absl::NotFoundError("lost"); };
  EXPECT_TRUE(Fails(RunBriefly({.turns = 30, .on_fetch = lose}), Code::kInternal,
                    {"no tokens hit in storage", "no pages read from disk"}));
}

}  // namespace
}  // namespace kvtier::test
