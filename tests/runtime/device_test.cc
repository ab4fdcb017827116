#include "kvtier/device.h"

#include <atomic>
#include <set>
#include <type_traits>

#include "kvtier/log.h"
#include "runtime/unused_gpu.h"
#include "support/devices.h"
#include "support/faulty_device.h"
#include "support/hold.h"

namespace kvtier::test {
namespace {

using Streams = OnEachDevice;
KVTIER_TEST_ON_EACH_DEVICE(Streams);

TEST(OpenDevice, AutoIsTheFirstGpuOrElseTheCpu) {
  const std::vector<std::string> names = Device::List();
  EXPECT_EQ(Must(Device::Open()).name(), names.size() > 1 ? "cuda:0" : "cpu");
  for (const std::string& name : names) EXPECT_EQ(Must(Device::Open(name)).name(), name);
  const Device cpu = Must(Device::Open("cpu"));
  EXPECT_TRUE(cpu == Must(Device::Open("cpu")));
}

TEST(OpenDevice, AWrongNameIsRefusedWithTheCause) {
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:1x"}) {
    EXPECT_TRUE(IsInvalid(Device::Open(name), {name, "cuda:N"}));
  }
  EXPECT_TRUE(Fails(Device::Open("cuda:99"), absl::StatusCode::kNotFound));
}

TEST(OpenDevice, AGpuThatCannotBeUsedIsExplainedAndAnAbsentOneIsNot) {
  using internal::ExplainUnusedGpu;
  using ::testing::HasSubstr;
  EXPECT_THAT(ExplainUnusedGpu({13000, 12040, "no"}, true),
              HasSubstr("for CUDA 12.4, is too old for this build's CUDA 13.0"));
  EXPECT_THAT(ExplainUnusedGpu({12080, 12040, "a mismatch"}, true), HasSubstr("a mismatch"));
  EXPECT_THAT(ExplainUnusedGpu({13000, 0, "no"}, true), HasSubstr("libcuda.so.1"));
  EXPECT_THAT(ExplainUnusedGpu({}, true), HasSubstr("without the CUDA toolkit"));
  EXPECT_EQ(ExplainUnusedGpu({}, false), "");
  EXPECT_EQ(ExplainUnusedGpu({13000, 0, "no"}, false), "");
  EXPECT_EQ(ExplainUnusedGpu({13000, 13000, ""}, true), "");  // CUDA_VISIBLE_DEVICES hides all
}

// Disabled, since it needs old_driver.cc in the driver's place. CTest runs it so.
TEST(OldDriver, DISABLED_AutoSaysOnceWhyItUsesTheCpu) {
  std::vector<std::string> errors;
  SetLogSink([&](LogLevel, std::string_view text) { errors.emplace_back(text); }, LogLevel::kError);
  EXPECT_OK(Device::Open("cpu").status());
  EXPECT_THAT(errors, ::testing::IsEmpty());
  for (int i = 0; i < 2; ++i) EXPECT_EQ(Must(Device::Open("auto")).name(), "cpu");
  SetLogSink(nullptr);
  EXPECT_THAT(errors, ::testing::ElementsAre(::testing::HasSubstr("CUDA 11.4, is too old")));
  EXPECT_TRUE(Fails(Device::Open("cuda"), absl::StatusCode::kNotFound, {"CUDA 11.4, is too old"}));
}

TEST_P(Streams, WorkIsQueuedAndRunsInOrder) {
  std::vector<int> order;
  Hold hold(device(), stream());
  for (int i = 0; i < 3; ++i) ASSERT_OK(device().Enqueue(stream(), [&, i] { order.push_back(i); }));
  const Event done = Must(device().Record(stream()));
  EXPECT_TRUE(Fails(done.Await(absl::ZeroDuration()), absl::StatusCode::kDeadlineExceeded));
  EXPECT_TRUE(Fails(done.Since(done), absl::StatusCode::kFailedPrecondition));
  hold.Release();
  ASSERT_OK(done.Await());
  EXPECT_THAT(order, ::testing::ElementsAre(0, 1, 2));
}

TEST_P(Streams, AnEventOrdersAnotherStreamAndCarriesItsTime) {
  const OwnedStream other = Must(device().CreateStream());
  const Buffer buffer = ToDevice(device(), Bytes(64, 1), stream());
  const Buffer newer = ToDevice(device(), Bytes(64, 2), stream());
  const Event start = Must(device().Record(stream()));
  const Hold hold(device(), stream(), absl::Milliseconds(20));
  ASSERT_OK(device().Copy(buffer.data(), newer.data(), 64, stream()));
  const Event written = Must(device().Record(stream()));
  ASSERT_OK(written.Wait(other));
  EXPECT_TRUE(SameBytes(Download(device(), buffer.data(), 64, other), Bytes(64, 2)));
  EXPECT_GT(Must(written.Since(start)), absl::ZeroDuration());
}

static_assert(std::is_convertible_v<OwnedStream&, Stream> &&
                  !std::is_convertible_v<OwnedStream, Stream>,
              "a temporary would leave a dangling stream");

TEST_P(Streams, ADroppedStreamStillRunsItsWork) {
  std::atomic<int> ran = 0;
  for (int i = 0; i < 20; ++i) {
    const OwnedStream dropped = Must(device().CreateStream());
    ASSERT_OK(device().Enqueue(dropped, [&] { ++ran; }));
  }
  ASSERT_OK(device().Synchronize());
  EXPECT_EQ(ran, 20);
}

TEST_P(Streams, WrongSizesAreRefused) {
  EXPECT_TRUE(IsInvalid(device().Allocate(0), {"bytes is 0"}));
  EXPECT_TRUE(Fails(device().Allocate(int64_t{1} << 47), absl::StatusCode::kResourceExhausted,
                    {"140737488355328"}));
  EXPECT_TRUE(IsInvalid(device().Copy(nullptr, this, 1, stream()), {"destination is null"}));
}

TEST(CpuDevice, RefusesAStreamThatIsNotItsOwn) {
  const OwnedStream foreign = Must(FreshCpuDevice().CreateStream());
  EXPECT_TRUE(IsInvalid(FreshCpuDevice().Record(foreign), {"not an open stream"}));
}

std::string Interleaving(uint64_t seed) {
  const Device device = SeededDevice(seed);
  std::string order;
  for (char name : {'a', 'b', 'c'}) {
    const OwnedStream stream = Must(device.CreateStream());
    for (int i = 0; i < 4; ++i) Must(device.Enqueue(stream, [&, name] { order += name; }));
  }
  Must(device.Synchronize());
  return order;
}

TEST(CpuDevice, ASeedPicksOneOfManyOrders) {
  std::set<std::string> orders;
  for (int seed = 0; seed < 50; ++seed) {
    EXPECT_EQ(Interleaving(seed), Interleaving(seed));
    orders.insert(Interleaving(seed));
  }
  EXPECT_GT(orders.size(), 15);
}

TEST(CpuDevice, ABrokenDeviceDropsItsWorkAndSaysWhy) {
  const Device device = FreshCpuDevice();
  bool ran = false;
  const Hold hold(device, Stream());
  ASSERT_OK(device.Enqueue(Stream(), [&] { ran = true; }));
  const Event done = Must(device.Record(Stream()));
  BreakDevice(device);
  EXPECT_EQ(done.Await(), InjectedError());
  EXPECT_EQ(device.Synchronize(), InjectedError());
  EXPECT_FALSE(ran);
}

}  // namespace
}  // namespace kvtier::test
