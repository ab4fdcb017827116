// Living beside an engine's own use of CUDA.

#include <cuda_runtime_api.h>

#include <atomic>
#include <thread>

#include "support/faulty_device.h"
#include "support/hold.h"
#include "transfer/rig.h"

namespace kvtier::test {
namespace {

class BesideCuda : public OnEachDevice {
 protected:
  cudaStream_t native() const { return static_cast<cudaStream_t>(stream().native()); }
};
INSTANTIATE_TEST_SUITE_P(On, BesideCuda, ::testing::Values("cuda0"),
                         [](const auto& info) { return info.param; });

TEST_P(BesideCuda, EveryKindOfStreamOrdersATransfer) {
  const KvGeometry geometry = SmallMha(1, 64);
  ASSERT_EQ(geometry.page_bytes(), 4 * kKiB);
  for (CopyPath path : kForcedPaths) {
    for (Stream caller :
         {Stream(), Stream(cudaStreamLegacy), Stream(cudaStreamPerThread), stream()}) {
      Rig rig = Rig::Make(device(), caller, geometry, 24, {.path = path});
      const Buffer filler = rig.device.Filler(0x22);
      const Hold hold(device(), caller, absl::Milliseconds(20));
      rig.device.QueueFill(Sequence(0, 12, 2), filler, caller);
      ASSERT_OK(rig.Backup(Sequence(0, 12), Sequence(11, 12, -1)).Wait(caller));
      ASSERT_OK(rig.Load(Sequence(0, 12), Sequence(12, 12)).Wait(caller));
      EXPECT_TRUE(rig.device.Matches());
      EXPECT_TRUE(rig.host.Matches());
    }
  }
}

TEST_P(BesideCuda, AGraphReplayedBehindALoadSeesThatLoad) {
  const FaultyDevice faulty(device());
  Rig rig =
      Rig::Make(faulty.device(), stream(), SmallMha(4, 4096), 16, {.path = CopyPath::kMapped});
  const Indices pages = Sequence(0, 16);
  const int64_t bytes = rig.device_pool.bytes();
  const Buffer read = Must(device().Allocate(bytes));
  const Transfer earlier = rig.Load(pages, pages);
  ASSERT_OK(earlier.Await());

  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(native(), cudaStreamCaptureModeGlobal), cudaSuccess);
  constexpr auto kRefused = absl::StatusCode::kFailedPrecondition;
  EXPECT_TRUE(Fails(earlier.WaitLayer(0, stream()), kRefused, {"captured"}));
  EXPECT_TRUE(Fails(rig.engine.Load(pages, pages, stream()), kRefused, {"captured"}));
  EXPECT_TRUE(Fails(rig.device_pool.Allocate(1, stream()), kRefused, {"captured"}));
  for (int layer = 0; layer < 4; ++layer) {
    EXPECT_OK(device().Copy(read.data() + layer * bytes / 4,
                            rig.device_pool.planes()[2 * layer].base, bytes / 4, stream()));
  }
  ASSERT_EQ(cudaStreamEndCapture(native(), &graph), cudaSuccess);
  cudaGraphExec_t reader = nullptr;
  ASSERT_EQ(cudaGraphInstantiate(&reader, graph, 0), cudaSuccess);

  for (int round = 1; round <= 10; ++round) {
    rig.host.Fill(pages, round);
    std::optional<Hold> hold;
    int layer = 0;
    faulty.SetHook([&](const CallInfo& call) {
      if (call.call == Call::kMove && layer++ == 2)
        hold.emplace(device(), call.stream, absl::Milliseconds(20));
      return absl::OkStatus();
    });
    ASSERT_OK(rig.Load(pages, pages).Wait(stream()));
    faulty.SetHook(nullptr);
    ASSERT_TRUE(hold.has_value());
    ASSERT_EQ(cudaGraphLaunch(reader, native()), cudaSuccess);
    EXPECT_TRUE(SameBytes(Download(device(), read.data(), bytes, stream()), Bytes(bytes, round)));
  }
  cudaGraphExecDestroy(reader);
  cudaGraphDestroy(graph);
}

TEST_P(BesideCuda, TransfersDoNotSpoilAnotherThreadsCapture) {
  const OwnedStream other = Must(device().CreateStream());
  std::atomic<int> reports = 0;
  Rig rig = Rig::Make(device(), other, SmallMha(), 8,
                      {.observer = [&](const TransferReport&) { ++reports; }});
  const Buffer scratch = Must(device().Allocate(256));
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(native(), cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(cudaMemsetAsync(scratch.data(), 0, 256, native()), cudaSuccess);
  std::jthread([&] {
    for (int i = 0; i < 20; ++i) EXPECT_OK(rig.Backup({0, 1}, {2, 5}).Await());
    for (int waits = 0; reports < 20 && waits < 60'000; ++waits)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }).join();
  EXPECT_EQ(cudaStreamEndCapture(native(), &graph), cudaSuccess);
  EXPECT_EQ(reports, 20);
  cudaGraphDestroy(graph);
  EXPECT_TRUE(rig.Matches());
}

TEST_P(BesideCuda, TheDefaultStreamIsRefusedWhileABlockingOneIsCaptured) {
  Rig rig = Rig::Make(device(), Stream(), SmallMha(), 2);
  cudaStream_t blocking = nullptr;
  ASSERT_EQ(cudaStreamCreate(&blocking), cudaSuccess);
  ASSERT_EQ(cudaStreamBeginCapture(blocking, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_TRUE(Fails(rig.engine.Backup(Indices{0}, Indices{1}, Stream()),
                    absl::StatusCode::kFailedPrecondition, {"Capture"}));
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(blocking, &graph), cudaSuccess);
  cudaGraphDestroy(graph);
  cudaStreamDestroy(blocking);
  EXPECT_OK(rig.Backup({0}, {1}).Await());
  EXPECT_TRUE(rig.Matches());
}

TEST_P(BesideCuda, HostMemoryIsNotTakenForDeviceMemory) {
  const Rig rig = Rig::Make(device(), stream(), SmallMha(), 1);
  const Indices list = {0};
  EXPECT_TRUE(IsInvalid(rig.engine.Backup(IndexList::OnDevice(list.data(), 1), list, stream()),
                        {"device list", "cuda:0"}));
  std::vector<std::byte> pageable(1024);
  EXPECT_TRUE(IsInvalid(
      DevicePool::Borrow(device(), Must(KvGeometry::FromPlanes({{0, 1024}}, DType::kFloat16, 1)),
                         {{{pageable.data(), 1024}}, 1}),
      {"planes[0]", "cuda:0"}));
  EXPECT_TRUE(Fails(device().Allocate(int64_t{1} << 45), absl::StatusCode::kResourceExhausted));
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

}  // namespace
}  // namespace kvtier::test
