// Dropped handles, many threads, bounds and device failures.

#include <atomic>
#include <future>
#include <thread>

#include "core/access.h"
#include "support/faulty_device.h"
#include "support/hold.h"
#include "transfer/rig.h"
#include "transfer/transfer_state.h"

namespace kvtier::test {
namespace {

using Lifetime = OnEachDevice;
KVTIER_TEST_ON_EACH_DEVICE(Lifetime);

TEST_P(Lifetime, ATransferEndsThoughEveryOtherHandleIsDropped) {
  const KvGeometry geometry = SmallMha();
  Bytes host_memory(geometry.page_bytes(), 0xEE);
  bool owner_dropped = false;
  Transfer backup;
  std::optional<Hold> hold;
  {
    const DevicePool device_pool = Must(DevicePool::Create(device(), geometry, {.pages = 1}));
    const HostPool host_pool = Must(
        HostPool::Borrow(device_pool, HostLayout::kPageMajor, host_memory.data(), 1,
                         std::shared_ptr<void>(nullptr, [&](void*) { owner_dropped = true; })));
    const TransferEngine engine = Must(TransferEngine::Create(device_pool, host_pool));
    const OwnedStream short_lived = Must(device().CreateStream());
    hold.emplace(device(), short_lived, absl::Milliseconds(50));
    backup = Must(engine.Backup(Indices{0}, Indices{0}, short_lived));
  }
  EXPECT_TRUE(owner_dropped);
  EXPECT_OK(backup.Await());
  EXPECT_OK(backup.Wait(stream()));
  EXPECT_TRUE(SameBytes(host_memory, Bytes(geometry.page_bytes(), 0)));
}

TEST_P(Lifetime, AnEngineCanBeDroppedByItsOwnCallback) {
  std::promise<void> dropped;
  std::optional<Rig> rig = Rig::Make(device(), stream(), SmallMha(), 2);
  auto last_copy = std::make_shared<std::optional<TransferEngine>>(
      Must(TransferEngine::Create(rig->device_pool, rig->host_pool)));
  Hold hold(device(), stream());
  const Transfer first = Must((*last_copy)->Backup(Indices{0}, Indices{0}, stream()));
  const Transfer second = Must((*last_copy)->Backup(Indices{1}, Indices{1}, stream()));
  internal::Access::Impl(first)->OnEnd([last_copy](const absl::Status&) { last_copy->reset(); });
  internal::Access::Impl(second)->OnEnd([&](const absl::Status&) { dropped.set_value(); });
  hold.Release();
  ASSERT_EQ(dropped.get_future().wait_for(std::chrono::seconds(60)), std::future_status::ready);
  EXPECT_FALSE(last_copy->has_value());
  EXPECT_OK(second.Await());
}

TEST_P(Lifetime, MoreTransfersThanTheBoundAllEnd) {
  std::atomic<int> reports = 0;
  {
    Rig rig = Rig::Make(
        device(), stream(), SmallMha(1, 8, 1), 1500,
        {.observer = [&](const TransferReport& report) { reports += report.status.ok(); }});
    const Hold hold(device(), stream(), absl::Milliseconds(200));
    for (int page = 0; page < 1500; ++page) rig.Backup({page}, {1499 - page});
    EXPECT_TRUE(rig.Matches());
  }
  EXPECT_EQ(reports, 1500);
}

TEST_P(Lifetime, ThreadsShareAnEngineAndNothingIsAllocatedOnTheDevice) {
  const FaultyDevice faulty(device());
  Rig rig = Rig::Make(faulty.device(), stream(), SmallMha(), 32,
                      {.staging_bytes = 64 * kKiB, .path = CopyPath::kStaged});
  faulty.SetHook([](const CallInfo& call) {
    return call.call == Call::kAllocate ? InjectedError() : absl::OkStatus();
  });
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < 4; ++thread) {
      const Indices lower = Sequence(8 * thread, 4);
      const Indices upper = Sequence(8 * thread + 4, 4);
      rig.host.CopyFrom(rig.device, lower, upper, IndexUnit::kPages);
      rig.device.CopyFrom(rig.host, upper, upper, IndexUnit::kPages);
      threads.emplace_back([&, lower, upper] {
        const OwnedStream own = Must(faulty.device().CreateStream());
        for (int round = 0; round < 20; ++round) {
          EXPECT_OK(Must(rig.engine.Backup(lower, upper, own)).Wait(own));
          EXPECT_OK(Must(rig.engine.Load(upper, upper, own)).Wait(own));
        }
      });
    }
  }
  EXPECT_TRUE(rig.Matches());
  EXPECT_EQ(rig.engine.stats().load.transfers, 80);
}

TEST_P(Lifetime, AFailureOfAnyCallIsReportedAndTheEngineGoesOn) {
  for (CopyPath path : kForcedPaths) {
    const FaultyDevice faulty(device());
    Rig rig = Rig::Make(faulty.device(), stream(), SmallMha(), 4,
                        {.staging_bytes = 64 * kKiB, .path = path});
    for (bool load : {false, true}) {
      int failures = 0;
      for (;; ++failures) {
        (load ? rig.device : rig.host).Fill(Sequence(0, 4), failures);
        faulty.FailAfter(failures);
        const absl::StatusOr<Transfer> transfer =
            load ? rig.engine.Load(Indices{0, 1}, Indices{3, 2}, stream())
                 : rig.engine.Backup(Indices{0, 1}, Indices{1, 0}, stream());
        faulty.SetHook(nullptr);
        ASSERT_OK((load ? rig.Load({2, 3}, {2, 3}) : rig.Backup({2, 3}, {0, 1})).Await());
        ASSERT_TRUE(rig.Matches());
        if (transfer.ok()) break;
        ASSERT_EQ(transfer.status(), InjectedError());
      }
      EXPECT_GE(failures, 5);
    }
  }
}

TEST_P(Lifetime, AFailureOfAnyCallInCreationIsReported) {
  const FaultyDevice faulty(device());
  const auto create = [&]() -> absl::Status {
    const auto device_pool = DevicePool::Create(faulty.device(), SmallMha(), {.pages = 2});
    if (!device_pool.ok()) return device_pool.status();
    const auto host_pool = HostPool::Create(*device_pool, {.pages = 2});
    return host_pool.ok() ? TransferEngine::Create(*device_pool, *host_pool).status()
                          : host_pool.status();
  };
  int failures = 0;
  for (;; ++failures) {
    faulty.FailAfter(failures);
    const absl::Status status = create();
    if (status.ok()) break;
    ASSERT_TRUE(Fails(status, absl::StatusCode::kInternal, {"injected fault"}));
  }
  EXPECT_GE(failures, 10);
}

TEST(BrokenDevice, EveryPendingTransferEndsWithItsErrorOnce) {
  for (const Device& device : {FreshCpuDevice(), SeededDevice(1)}) {
    std::vector<absl::Status> reported;
    {
      Rig rig = Rig::Make(
          device, Stream(), SmallMha(), 4,
          {.observer = [&](const TransferReport& report) { reported.push_back(report.status); }});
      const Hold hold(device, Stream());
      const Transfer backup = rig.Backup({0}, {0});
      rig.Load({1}, {1});
      BreakDevice(device);
      EXPECT_EQ(backup.Await(), InjectedError());
      EXPECT_EQ(rig.engine.stats().backup.failed_transfers, 1);
      EXPECT_EQ(rig.engine.Backup(Indices{0}, Indices{0}, Stream()).status(), InjectedError());
    }
    EXPECT_THAT(reported, ::testing::ElementsAre(InjectedError(), InjectedError()));
  }
}

}  // namespace
}  // namespace kvtier::test
