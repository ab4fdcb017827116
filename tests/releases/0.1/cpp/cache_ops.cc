// The cache kernels. On the CPU device, any memory is device memory.

#include "kvtier/cache_ops.h"

#include <numeric>
#include <vector>

#include "program.h"

namespace release {
namespace {

using Floats = std::vector<float>;

constexpr int64_t kSlots[] = {5, -1, 2};

IndexList Slots() { return IndexList::OnDevice(kSlots, 3); }

Floats Ramp(float first, int count) {
  Floats numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

// Three tokens.
RowsView Rows(Floats& numbers, int heads, int head_dim) {
  return RowsView::Dense(numbers.data(), DType::kFloat32, 3, heads, head_dim);
}

// What a gather from Slots() into zeros gives back.
Floats WithoutPadding(Floats rows) {
  for (size_t i = rows.size() / 3; i < rows.size() / 3 * 2; ++i) rows[i] = 0;
  return rows;
}

void Finish(const CacheOps& ops) {
  Must(ops.device().Synchronize());
  Must(ops.TakeIndexError());
}

// `key_at` and `value_at` are where slot 5 has element 6 of head 1.
void OwnTensors(const CacheOps& ops, DeviceLayout layout, int key_at, int value_at) {
  const MhaShape shape = {1, 2, 8, 0, DType::kFloat32, 4, layout};
  Floats key = Ramp(1, 48), value = Ramp(101, 48), keys(256), values(256);
  const CacheView key_cache = CacheView::Keys(keys.data(), 4, shape);
  const CacheView value_cache = CacheView::Values(values.data(), 4, shape);
  Must(ops.ReshapeAndCache(Rows(key, 2, 8), Rows(value, 2, 8), key_cache, value_cache, Slots(),
                           Stream()));
  Floats key_back(48), value_back(48);
  Must(ops.Gather(Rows(key_back, 2, 8), Rows(value_back, 2, 8), key_cache, value_cache, Slots(),
                  Stream()));
  Must(ops.CopyBlocks({key_cache}, {value_cache}, std::vector{1}, std::vector{2}, Stream()));
  Must(ops.CopyBlocks({key_cache}, {value_cache}, std::vector{2, 3}, Stream()));
  Finish(ops);
  CHECK(key_back == WithoutPadding(key) && value_back == WithoutPadding(value));
  for (const int offset : {0, 64, 128}) {
    CHECK(keys[key_at + offset] == 15 && values[value_at + offset] == 115);
  }
}

void Latents(const CacheOps& ops) {
  Floats latent = Ramp(1, 24), rope = Ramp(101, 12), memory(96);
  const CacheView cache = {.data = memory.data(),
                           .dtype = DType::kFloat32,
                           .pages = 2,
                           .page_size = 4,
                           .heads = 1,
                           .head_dim = 12,
                           .page_stride = 48,
                           .token_stride = 12,
                           .head_stride = 12,
                           .group = 0,
                           .group_stride = 0};
  const RowsView rows = {.data = latent.data(),
                         .dtype = DType::kFloat32,
                         .tokens = 3,
                         .heads = 1,
                         .head_dim = 8,
                         .token_stride = 8,
                         .head_stride = 8,
                         .element_stride = 1};
  Must(ops.ConcatAndCache(rows, {rope.data(), DType::kFloat32, 3, 1, 4, 4, 4, 1}, cache, Slots(),
                          Stream()));
  Floats latent_back(24), rope_back(12);
  Must(ops.GatherAndSplit(Rows(latent_back, 1, 8), Rows(rope_back, 1, 4),
                          {memory.data(), DType::kFloat32, 2, 4, 1, 12, 48, 12, 12, 0, 0}, Slots(),
                          Stream()));
  Finish(ops);
  CHECK(memory[60] == 1 && memory[68] == 101);
  CHECK(latent_back == WithoutPadding(latent) && rope_back == WithoutPadding(rope));

  const int32_t past_the_end = 8;
  Must(ops.ConcatAndCache(rows, Rows(rope, 1, 4), cache, IndexList::OnDevice(&past_the_end, 1),
                          Stream()));
  Must(ops.device().Synchronize());
  CHECK(absl::IsOutOfRange(ops.TakeIndexError()));
}

// `code` is 1.5 in `dtype`.
void Scales(const CacheOps& ops, DType dtype, uint8_t code) {
  const float scales[] = {2, 4};
  const MhaShape shape = {
      .layers = 1, .kv_heads = 1, .head_dim = 16, .dtype = dtype, .page_size = 4};
  const KvScales both = {.key = {.data = &scales[0], .count = 1}, .value = {&scales[1], 1}};
  Floats key(48, 3), value(48, 6), key_back(48), value_back(48);
  const RowsView in[] = {Rows(key, 1, 16), Rows(value, 1, 16)};
  const RowsView out[] = {Rows(key_back, 1, 16), Rows(value_back, 1, 16)};
  const auto came_back = [&] {
    Finish(ops);
    const bool equal = key_back == WithoutPadding(key) && value_back == WithoutPadding(value);
    key_back.assign(48, 0);
    value_back.assign(48, 0);
    return equal;
  };

  std::vector<uint8_t> keys(128), values(128), latents(256);
  const CacheView key_cache = CacheView::Keys(keys.data(), 2, shape);
  const CacheView value_cache = CacheView::Values(values.data(), 2, shape);
  Must(ops.ReshapeAndCache(in[0], in[1], key_cache, value_cache, Slots(), Stream(), both));
  Must(ops.Gather(out[0], out[1], key_cache, value_cache, Slots(), Stream(),
                  KvScales{both.key, both.value}));
  CHECK(came_back() && keys[80] == code && values[80] == code);

  const CacheView cache = {latents.data(), dtype, 2, 4, 1, 32, 128, 32, 32};
  Must(ops.ConcatAndCache(in[0], in[1], cache, Slots(), Stream(), ScaleView{scales}));
  Must(ops.GatherAndSplit(out[0], out[1], cache, Slots(), Stream(), {scales}));
  CHECK(came_back() && latents[160] == code);

  const DevicePool pool =
      Must(DevicePool::Create(ops.device(), Must(KvGeometry::Mha(shape)), {.pages = 2}));
  Must(ops.ReshapeAndCache(in[0], in[1], pool, 0, Slots(), Stream(), both));
  Must(ops.Gather(out[0], out[1], pool, 0, Slots(), Stream(), both));
  CHECK(came_back() && *pool.planes()[1].At(1, 1) == std::byte{code});
}

// The geometry has two layers, and rows of 8 and 4 floats.
void InAPool(const CacheOps& ops, const KvGeometry& geometry) {
  const DevicePool pool = Must(DevicePool::Create(ops.device(), geometry, {.pages = 4}));
  Floats key = Ramp(1, 24), value = Ramp(101, 12), key_back(24), value_back(12);
  Must(ops.ReshapeAndCache(Rows(key, 1, 8), Rows(value, 1, 4), pool, 1, Slots(), Stream()));
  Must(ops.CopyBlocks(pool, std::vector{0, 1}, std::vector{2, 3}, Stream()));
  const int32_t copies[] = {13, -1, 10};
  Must(ops.Gather(Rows(key_back, 1, 8), Rows(value_back, 1, 4), pool, 1,
                  IndexList::OnDevice(copies, 3), Stream()));
  Finish(ops);
  CHECK(key_back == WithoutPadding(key) && value_back == WithoutPadding(value));
}

}  // namespace

void UseCacheOps() {
  const CacheOps ops = Must(CacheOps::Create(Must(Device::Open("cpu"))));
  OwnTensors(ops, DeviceLayout::kTokenMajor, 94, 94);
  OwnTensors(ops, DeviceLayout::kHeadMajor, 110, 110);
  OwnTensors(ops, DeviceLayout::kBlocked, 118, 121);
  Latents(ops);
  Scales(ops, DType::kFloat8E4M3, 0x3c);
  Scales(ops, DType::kFloat8E5M2, 0x3e);
  InAPool(ops, Must(KvGeometry::Mha({2, 1, 8, 4, DType::kFloat32, 4})));
  InAPool(ops, Must(KvGeometry::Mla({2, 8, 4, DType::kFloat32, 4})));
}

}  // namespace release
