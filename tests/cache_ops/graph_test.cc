#include <cuda_runtime_api.h>

#include "cache_ops/model.h"

namespace kvtier::test {
namespace {

using enum PlaneRole;

class Graph : public CacheOpsFixture {
 protected:
  void Overwrite(IndexList list, const Indices& indices) {
    Upload(device(), const_cast<void*>(list.data()), indices.data(), indices.size() * 8, stream());
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Graph);

TEST_P(Graph, EachReplayReadsTheListsAfresh) {
  if (!device().is_cuda()) GTEST_SKIP() << "needs a GPU";
  const auto native = static_cast<cudaStream_t>(stream().native());
  for (const DeviceLayout layout : kLayouts) {
    const MhaShape shape = {.kv_heads = 8, .head_dim = 64, .layout = layout};
    const Cache keys = NewCache(kKey, 6, shape);
    const Cache values = NewCache(kValue, 6, shape);
    const Rows input = NewRows(shape.dtype, 8, 8, 64);
    const std::vector<uint16_t> nans(5 * 8 * 64, 0x7FC0);
    input.memory->Put(3 * 1024, nans.data(), 5 * 1024);
    const Rows key = NewRows(shape.dtype, 8, 8, 64);
    const Rows value = NewRows(shape.dtype, 8, 8, 64);
    const IndexList slots = OnDevice(Indices(8, 0));
    const IndexList pair = OnDevice(Indices(2, 0));

    // Global mode fails the capture on any allocation or synchronisation.
    ASSERT_EQ(cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal), cudaSuccess);
    EXPECT_OK(
        ops().ReshapeAndCache(input.view, input.view, keys.view, values.view, slots, stream()));
    EXPECT_OK(ops().CopyBlocks({keys.view}, {values.view}, pair, stream()));
    EXPECT_OK(ops().CopyBlocks({keys.view}, {values.view}, Indices{2, 4}, stream()));
    EXPECT_OK(ops().Gather(key.view, value.view, keys.view, values.view, slots, stream()));
    EXPECT_OK(ops().TakeIndexError());
    cudaGraph_t graph = nullptr;
    ASSERT_EQ(cudaStreamEndCapture(native, &graph), cudaSuccess);
    size_t nodes = 0;
    ASSERT_EQ(cudaGraphGetNodes(graph, nullptr, &nodes), cudaSuccess);
    EXPECT_EQ(nodes, 4);
    cudaGraphExec_t replay = nullptr;
    ASSERT_EQ(cudaGraphInstantiate(&replay, graph, 0), cudaSuccess);

    for (const int64_t third : {9, 20, 96}) {
      const Indices now = {5, -1, third, -1, -1, -1, -1, -1};
      const int64_t source = third == 9 ? 0 : 1;
      Overwrite(slots, now);
      Overwrite(pair, {source, 2});
      ASSERT_EQ(cudaGraphLaunch(replay, native), cudaSuccess);
      for (const auto& [output, cache] : {std::pair(key, keys), {value, values}}) {
        ExpectWrite(input, cache, now);
        ExpectCopies(cache, {source, 2}, {2, 4});
        ExpectGather(output, cache, now);
      }
      EXPECT_TRUE(AllAsExpected());
      EXPECT_EQ(ops().TakeIndexError().ok(), third < 96);
    }
    EXPECT_EQ(cudaGraphExecDestroy(replay), cudaSuccess);
    EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
  }
}

}  // namespace
}  // namespace kvtier::test
