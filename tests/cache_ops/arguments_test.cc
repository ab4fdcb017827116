#include "cache_ops/model.h"

namespace kvtier::test {
namespace {

using enum DType;
using enum PlaneRole;

constexpr MhaShape kShape = {.layers = 2, .kv_heads = 2, .head_dim = 16};

// The arguments of a good call, for a test to spoil.
struct WriteCall {
  RowsView key;
  RowsView value;
  CacheView key_cache;
  CacheView value_cache;
  IndexList slots;
  KvScales scales;
};

class Arguments : public CacheOpsFixture {
 protected:
  WriteCall GoodCall() {
    return {NewRows(kBFloat16, 3, 2, 16).view, NewRows(kBFloat16, 3, 2, 16).view,
            NewCache(kKey, 4, kShape).view, NewCache(kValue, 4, kShape).view,
            OnDevice(Indices{0, 1, 2})};
  }

  absl::Status Run(const WriteCall& call) {
    return ops().ReshapeAndCache(call.key, call.value, call.key_cache, call.value_cache, call.slots,
                                 stream(), call.scales);
  }
};
KVTIER_TEST_ON_EACH_DEVICE(Arguments);

TEST_P(Arguments, ABadWriteIsRefusedByNameAndChangesNothing) {
  static const Indices host_slots = {0};
  const std::pair<void (*)(WriteCall&), const char*> cases[] = {
      {[](WriteCall& c) { c.key.head_dim = 8; },
       "key is 3 tokens of 2 heads of 8 in bf16, but key_cache is 4 pages of 16 tokens of 2 heads "
       "of 16"},
      {[](WriteCall& c) { c.value.heads = 1; }, "value is 3 tokens of 1 heads"},
      {[](WriteCall& c) { c.value.tokens = 2; }, "but value is 2 tokens"},
      {[](WriteCall& c) { c.key.tokens = c.value.tokens = 2; }, "slots has 3 entries"},
      {[](WriteCall& c) { c.key.tokens = -1; }, "key.tokens is -1"},
      {[](WriteCall& c) { c.key.dtype = kFloat16; }, "in fp16, but key_cache"},
      {[](WriteCall& c) { c.key.dtype = static_cast<DType>(9); }, "key.dtype is 9"},
      {[](WriteCall& c) { c.key_cache.dtype = kFloat8E4M3; }, "in fp8_e4m3, but value_cache"},
      {[](WriteCall& c) { c.key.dtype = kFloat8E5M2, c.key_cache.dtype = kFloat8E4M3; },
       "in fp8_e5m2, but"},
      {[](WriteCall& c) { c.value_cache.pages = 3; }, "value_cache is 3 pages"},
      {[](WriteCall& c) { c.value_cache.page_size = 8; }, "value_cache is 4 pages of 8 tokens"},
      {[](WriteCall& c) { c.key_cache.page_size = 0; }, "key_cache.page_size is 0"},
      {[](WriteCall& c) { c.key_cache.pages = 1 << 27; }, "key_cache.pages is 134217728"},
      {[](WriteCall& c) { c.key.heads = 0; }, "key.heads is 0"},
      {[](WriteCall& c) { c.key.head_dim = 1 << 21; }, "key.head_dim is 2097152"},
      {[](WriteCall& c) { c.key.head_dim = c.key_cache.head_dim = 0; }, "key.head_dim is 0"},
      {[](WriteCall& c) { c.key_cache.group = 5; }, "key_cache.group is 5"},
      {[](WriteCall& c) { c.key_cache.page_stride = 0; },
       "key_cache.page_stride is 0, so that elements overlap"},
      {[](WriteCall& c) { c.key_cache.head_stride = 15; }, "key_cache.head_stride is 15"},
      {[](WriteCall& c) { c.key_cache.token_stride = -32; }, "key_cache.token_stride is -32"},
      {[](WriteCall& c) { c.key_cache.page_stride = INT64_MAX; },
       "key_cache.page_stride is 9223372036854775807"},
      {[](WriteCall& c) { c.value.token_stride = INT64_MIN; },
       "value.token_stride is -9223372036854775808"},
      {[](WriteCall& c) { c.value.data = nullptr; }, "value has no data"},
      {[](WriteCall& c) { c.value_cache.data = static_cast<char*>(c.value_cache.data) + 1; },
       "value_cache is not aligned"},
      {[](WriteCall& c) { c.slots = host_slots; }, "slots is a list in host memory"},
      {[](WriteCall& c) { c.slots = IndexList::OnDevice(static_cast<int32_t*>(nullptr), 1); },
       "slots has no data"},
      {[](WriteCall& c) { c.slots = IndexList::OnDevice(host_slots.data(), -1); },
       "slots.size is -1"},
      {[](WriteCall& c) {
         c.key_cache.dtype = c.value_cache.dtype = kFloat8E4M3;
         c.scales.value = {static_cast<float*>(c.key.data), 3};
       },
       "scales.value.count is 3"},
  };
  const WriteCall good = GoodCall();
  for (const auto& [spoil, words] : cases) {
    WriteCall call = good;
    spoil(call);
    EXPECT_TRUE(IsInvalid(Run(call), {words}));
  }
  EXPECT_TRUE(AllAsExpected());
  EXPECT_OK(Run(good));
}

TEST_P(Arguments, AGpuRefusesPlainHostMemory) {
  if (!device().is_cuda()) GTEST_SKIP() << "the CPU can use any memory";
  Indices host(64);
  WriteCall call = GoodCall();
  call.slots = IndexList::OnDevice(host.data(), 3);
  EXPECT_TRUE(IsInvalid(Run(call), {"slots is not in memory", device().name()}));
  call.key.data = host.data();
  EXPECT_TRUE(IsInvalid(Run(call), {"key is not in memory"}));
  EXPECT_TRUE(AllAsExpected());
}

TEST_P(Arguments, GatherRefusesRowsThatOverlap) {
  WriteCall call = GoodCall();
  call.value.token_stride = 0;
  EXPECT_TRUE(IsInvalid(
      ops().Gather(call.key, call.value, call.key_cache, call.value_cache, call.slots, stream()),
      {"value.token_stride is 0"}));
}

TEST_P(Arguments, MlaPartsMustFillTheRow) {
  const WriteCall call = GoodCall();
  EXPECT_TRUE(
      IsInvalid(ops().ConcatAndCache(call.key, call.value, call.key_cache, call.slots, stream()),
                {"latent.head_dim is 16", "rope.head_dim is 16", "cache.head_dim, 16"}));
}

TEST_P(Arguments, APoolMustSuitTheCall) {
  const WriteCall call = GoodCall();
  const auto write = [&](const Device& on, const absl::StatusOr<KvGeometry>& geometry, int layer) {
    const DevicePool pool = Must(DevicePool::Create(on, Must(geometry), {.pages = 2}));
    return ops().ReshapeAndCache(call.key, call.value, pool, layer, call.slots, stream());
  };
  EXPECT_OK(write(device(), KvGeometry::Mha(kShape), 1));
  EXPECT_TRUE(IsInvalid(write(device(), KvGeometry::Mha(kShape), 2), {"layer is 2"}));
  EXPECT_TRUE(IsInvalid(write(FreshCpuDevice(), KvGeometry::Mha(kShape), 0), {"another device"}));
  EXPECT_TRUE(IsInvalid(write(device(), KvGeometry::Mla({.layers = 1}), 0), {"latent_dim is 512"}));
  EXPECT_TRUE(IsInvalid(write(device(), KvGeometry::FromPlanes({{0, 64}}, kBFloat16, 16), 0),
                        {"no MhaShape or MlaShape"}));
}

TEST_P(Arguments, ABadCopyIsRefusedByNameAndChangesNothing) {
  const CacheView cache = NewCache(kKey, 4, kShape).view;
  const CacheView fewer = NewCache(kKey, 3, kShape).view;
  const auto copy = [&](IndexList sources, IndexList destinations) {
    return ops().CopyBlocks({cache}, {}, sources, destinations, stream());
  };
  Indices late(3000, 1);
  late.back() = 4;
  EXPECT_TRUE(IsInvalid(copy(Indices(3000, 0), late), {"destination of pair 2999 is 4", "0 to 3"}));
  EXPECT_TRUE(IsInvalid(copy(Indices{0, -1}, Indices{1, 2}), {"source of pair 1 is -1"}));
  EXPECT_TRUE(IsInvalid(copy(Indices{0, 1}, Indices{2}), {"sources has 2", "destinations has 1"}));
  EXPECT_TRUE(IsInvalid(copy(Indices{0}, OnDevice(Indices{2})), {"both be on the host"}));

  const Indices pair = {0, 1};
  EXPECT_TRUE(
      IsInvalid(ops().CopyBlocks({cache}, {}, Indices{0, 1, 2}, stream()), {"pairs has 3"}));
  EXPECT_TRUE(IsInvalid(ops().CopyBlocks({}, {}, pair, stream()), {"key_caches has 0 layers"}));
  EXPECT_TRUE(
      IsInvalid(ops().CopyBlocks({cache}, {cache, cache}, pair, stream()), {"value_caches 2"}));
  EXPECT_TRUE(IsInvalid(ops().CopyBlocks({cache}, {fewer}, pair, stream()),
                        {"value_caches[0] has 3 pages"}));
  EXPECT_TRUE(IsInvalid(ops().CopyBlocks({cache, CacheView()}, {}, pair, stream()),
                        {"key_caches[1].heads is 0"}));
  EXPECT_TRUE(AllAsExpected());
}

}  // namespace
}  // namespace kvtier::test
