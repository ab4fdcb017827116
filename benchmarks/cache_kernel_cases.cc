// The cache kernels in replayed graphs, against a dense copy that reads and writes as many bytes
// and is launched in the same way.

#include <cuda_runtime_api.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "dense_copy.h"
#include "harness.h"
#include "kvtier/cache_ops.h"

namespace kvtier::bench {
namespace {

// A graph holds this many launches, which go round several sets of rows and slots.
constexpr int kLaunches = 32;
constexpr int kSets = 8;
constexpr int kMostTokens = 8192;
constexpr Rounds kRounds = {.warm_up = 2, .measured = 21};
constexpr float kFp8Scale = 0.02f;

void Check(cudaError_t error) { Require(error == cudaSuccess, cudaGetErrorString(error)); }

// What all the cases share.
struct Rig {
  explicit Rig(const Device& on)
      : device(on),
        stream(Must(on.CreateStream())),
        ops(Must(CacheOps::Create(on))),
        host_input(int64_t{kSets} * kMostTokens * 3 * 1024) {
    Check(cudaSetDevice(on.cuda_ordinal()));
    overlap = CanOverlapLaunches();
    FillRandom(host_input.data(), host_input.size() * 2, 1);
    // As bf16 these are from 2^-7 to 2 in size, which the scale maps to normal fp8 numbers.
    for (uint16_t& element : host_input) element = (element & 0x83FF) | 0x3C00;
    input = Upload(host_input);
  }

  cudaStream_t native() const {
    return static_cast<cudaStream_t>(static_cast<Stream>(stream).native());
  }

  template <typename T>
  Buffer Upload(const std::vector<T>& values) const {
    Buffer buffer = Must(device.Allocate(values.size() * sizeof(T)));
    Must(device.Copy(buffer.data(), values.data(), buffer.size(), stream));
    Must(device.Synchronize(stream));
    return buffer;
  }

  std::vector<uint8_t> Download(const void* source, int64_t size) const {
    std::vector<uint8_t> bytes(size);
    Must(device.Copy(bytes.data(), source, size, stream));
    Must(device.Synchronize(stream));
    return bytes;
  }

  const uint8_t* OnHost(const void* in_input) const {
    return reinterpret_cast<const uint8_t*>(host_input.data()) +
           (static_cast<const std::byte*>(in_input) - input.data());
  }

  Device device;
  OwnedStream stream;
  CacheOps ops;
  std::vector<uint16_t> host_input;
  Buffer input;
  bool overlap = false;
};

// Captures `launch` that many times, and samples the microseconds that one takes.
Sampler GraphOf(const Rig& rig, int launches, const std::function<void(int)>& launch) {
  Check(cudaStreamBeginCapture(rig.native(), cudaStreamCaptureModeGlobal));
  for (int i = 0; i < launches; ++i) launch(i);
  cudaGraph_t graph = nullptr;
  Check(cudaStreamEndCapture(rig.native(), &graph));
  cudaGraphExec_t made = nullptr;
  Check(cudaGraphInstantiate(&made, graph, 0));
  Check(cudaGraphDestroy(graph));
  return [&rig, launches, replay = std::shared_ptr<CUgraphExec_st>(made, cudaGraphExecDestroy)] {
    const auto queue = [&] { Check(cudaGraphLaunch(replay.get(), rig.native())); };
    // Untimed, so that neither side is measured in the GPU's caches as the other left them.
    queue();
    return DeviceSeconds(rig.device, rig.stream, queue) * 1e6 / launches;
  };
}

std::vector<int64_t> Shuffled(int64_t count) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(1));
  return order;
}

struct WriteShape {
  // With `mla`, K is the latent and V the rotary part.
  MhaShape cache = {.kv_heads = 8, .head_dim = 128, .value_head_dim = 128};
  bool mla = false;
  int pages = 10000;
  int tokens = 0;
  bool paged = false;
};

class Writer {
 public:
  Writer(const Rig& rig, const WriteShape& shape) : rig_(rig), shape_(shape) {
    const int page_size = shape.cache.page_size;
    const std::vector<int64_t> order = Shuffled(shape.pages * (shape.paged ? 1 : page_size));
    set_stride_ = (shape.tokens + page_size - 1) / page_size * page_size;
    for (int i = 0; i < kSets * set_stride_; ++i) {
      slots_.push_back(shape.paged ? order[i / page_size] * page_size + i % page_size : order[i]);
    }
    device_slots_ = rig.Upload(slots_);
    scale_ = rig.Upload(std::vector{kFp8Scale});

    MhaShape stored = shape.cache;
    if (shape.mla) stored.head_dim += stored.value_head_dim;
    for (int side = 0; side < (shape.mla ? 1 : 2); ++side) {
      CacheView& view = caches_[side];
      view = (side == 0 ? CacheView::Keys : CacheView::Values)(nullptr, shape.pages, stored);
      memory_[side] =
          Must(rig.device.Allocate(shape.pages * view.page_stride * DTypeBytes(view.dtype)));
      view.data = memory_[side].data();
      Check(cudaMemsetAsync(view.data, 0, memory_[side].size(), rig.native()));
    }
    dense_ = Must(rig.device.Allocate(kSets * (DenseBytes(0) + DenseBytes(1))));
  }

  void Write(int set) const {
    const IndexList slots =
        IndexList::OnDevice(device_slots_.as<int64_t>() + set * set_stride_, shape_.tokens);
    const ScaleView scale = {scale_.as<float>()};
    Must(shape_.mla
             ? rig_.ops.ConcatAndCache(Rows(set, 0), Rows(set, 1), caches_[0], slots, rig_.stream)
             : rig_.ops.ReshapeAndCache(Rows(set, 0), Rows(set, 1), caches_[0], caches_[1], slots,
                                        rig_.stream, {scale, scale}));
  }

  void CopyDensely(int set) const {
    Check(Launch({.sources = {RowsOf(set, 0), RowsOf(set, 1)},
                  .destinations = {DenseOf(set, 0), DenseOf(set, 1)},
                  .row_bytes = {RowBytes(0), RowBytes(1)},
                  .source_stride = TokenBytes(),
                  .rows = shape_.tokens,
                  .narrow = fp8()},
                 rig_.overlap, rig_.native()));
  }

  // Looks at up to 16 tokens of each set, the last among them.
  void Verify() const {
    Must(rig_.ops.TakeIndexError());
    for (int set = 0; set < kSets; ++set) {
      for (int token = shape_.tokens - 1; token >= 0; token -= shape_.tokens / 16 + 1) {
        for (int side = 0; side < 2; ++side) VerifyRow(set, token, side);
      }
      for (int side = 0; side < 2; ++side) VerifyLastDenseRow(set, side);
    }
  }

 private:
  bool fp8() const { return DTypeBytes(shape_.cache.dtype) == 1; }
  DType dtype() const { return fp8() ? DType::kBFloat16 : shape_.cache.dtype; }
  int HeadSize(int side) const {
    return side == 0 ? shape_.cache.head_dim : shape_.cache.value_head_dim;
  }
  int RowBytes(int side) const {
    return shape_.cache.kv_heads * HeadSize(side) * DTypeBytes(dtype());
  }
  // The rows are slices of one tensor: Q, K and V, or the latent and the rotary part.
  int QueryBytes() const { return shape_.mla ? 0 : RowBytes(0); }
  int TokenBytes() const { return QueryBytes() + RowBytes(0) + RowBytes(1); }

  std::byte* RowsOf(int set, int side) const {
    return rig_.input.data() + set * shape_.tokens * TokenBytes() + QueryBytes() +
           side * RowBytes(0);
  }

  int64_t DenseBytes(int side) const {
    return int64_t{shape_.tokens} * RowBytes(side) / (fp8() ? 2 : 1);
  }
  std::byte* DenseOf(int set, int side) const {
    return dense_.data() + set * (DenseBytes(0) + DenseBytes(1)) + side * DenseBytes(0);
  }

  RowsView Rows(int set, int side) const {
    return {RowsOf(set, side),     dtype(),        shape_.tokens,
            shape_.cache.kv_heads, HeadSize(side), TokenBytes() / DTypeBytes(dtype()),
            HeadSize(side)};
  }

  static bool IsNearestE4m3(uint8_t code, const uint8_t* bf16) {
    const float wanted = std::bit_cast<float>(uint32_t{bf16[1]} << 24 | bf16[0] << 16) / kFp8Scale;
    const float ulp = std::ldexp(code >= 128 ? -1.0f : 1.0f, code / 8 % 16 - 10);
    return std::fabs(wanted / ulp - (8 + code % 8)) <= 0.5f;
  }

  void VerifyRow(int set, int token, int side) const {
    const CacheView& view = caches_[shape_.mla ? 0 : side];
    const int bytes = DTypeBytes(view.dtype);
    const int64_t slot = slots_[set * set_stride_ + token];
    const int64_t page_bytes = view.page_stride * bytes;
    const std::vector<uint8_t> page = rig_.Download(
        static_cast<std::byte*>(view.data) + slot / view.page_size * page_bytes, page_bytes);
    const uint8_t* wanted = rig_.OnHost(RowsOf(set, side) + token * TokenBytes());
    for (int head = 0; head < view.heads; ++head) {
      for (int d = 0; d < HeadSize(side); ++d, wanted += DTypeBytes(dtype())) {
        int64_t at = slot % view.page_size * view.token_stride + head * view.head_stride;
        at += view.group == 0 ? d : d / view.group * view.group_stride + d % view.group;
        if (shape_.mla) at += side * HeadSize(0);
        Require(fp8() ? IsNearestE4m3(page[at], wanted)
                      : std::memcmp(&page[at * bytes], wanted, bytes) == 0,
                "the cache holds wrong bytes");
      }
    }
  }

  void VerifyLastDenseRow(int set, int side) const {
    const int step = fp8() ? 2 : 1;
    const int bytes = RowBytes(side) / step;
    const auto row = rig_.Download(DenseOf(set, side) + DenseBytes(side) - bytes, bytes);
    const uint8_t* wanted = rig_.OnHost(RowsOf(set, side) + (shape_.tokens - 1) * TokenBytes());
    for (int i = 0; i < bytes; ++i) {
      Require(row[i] == wanted[(i + 1) * step - 1], "the baseline wrote wrong bytes");
    }
  }

  const Rig& rig_;
  WriteShape shape_;
  int set_stride_ = 0;
  std::vector<int64_t> slots_;
  Buffer device_slots_;
  Buffer scale_;
  Buffer dense_;
  Buffer memory_[2];
  CacheView caches_[2];
};

const Rig& RigOf(Context& context) {
  return context.Shared<Rig>("cache kernels", context.device());
}

Result MeasureWrite(const Rig& rig, const WriteShape& shape) {
  const Writer writer(rig, shape);
  const auto [ours, dense] =
      Compare(GraphOf(rig, kLaunches, [&](int i) { writer.Write(i % kSets); }),
              GraphOf(rig, kLaunches, [&](int i) { writer.CopyDensely(i % kSets); }), kRounds);
  writer.Verify();
  return {ours, dense, "us"};
}

// The caller's time for a write outside a graph, against that for launching the dense copy.
Result MeasureCall(Context& context) {
  const Rig& rig = RigOf(context);
  const Writer writer(rig, {.tokens = 42});
  const auto sampler = [&](void (Writer::*launch)(int) const) {
    return [&, launch] {
      Must(rig.device.Synchronize(rig.stream));
      return 1e6 / kLaunches * Seconds([&] {
               for (int i = 0; i < kLaunches; ++i) (writer.*launch)(i % kSets);
             });
    };
  };
  const auto [ours, dense] =
      Compare(sampler(&Writer::Write), sampler(&Writer::CopyDensely), kRounds);
  writer.Verify();
  return {ours, dense, "us"};
}

Result MeasureCopyBlocks(Context& context) {
  constexpr int kPairs = 512;
  constexpr int kPages = 2048;
  const Rig& rig = RigOf(context);
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 32, .kv_heads = 8, .head_dim = 128}));
  const DevicePool pool = Must(DevicePool::Create(rig.device, geometry, {.pages = kPages}));
  const int64_t page_bytes = geometry.planes()[0].page_bytes;
  const auto first_contents = [&](size_t plane) { return rig.input.data() + plane * 4098; };
  for (size_t plane = 0; plane < pool.planes().size(); ++plane) {
    Must(rig.device.Copy(pool.planes()[plane].base, first_contents(plane), kPages * page_bytes,
                         rig.stream));
  }
  const std::vector<int64_t> pages = Shuffled(kPages);
  const Buffer lists = rig.Upload(pages);
  const int64_t bytes = kPairs * geometry.page_bytes();
  const Buffer dense = Must(rig.device.Allocate(2 * bytes));
  for (int64_t done = 0; done < bytes; done += 256 * kMiB) {
    Must(rig.device.Copy(dense.data() + done, rig.input.data(), 256 * kMiB, rig.stream));
  }

  const Sampler copy_blocks = GraphOf(rig, 1, [&](int) {
    Must(rig.ops.CopyBlocks(pool, IndexList::OnDevice(lists.as<int64_t>(), kPairs),
                            IndexList::OnDevice(lists.as<int64_t>() + kPairs, kPairs), rig.stream));
  });
  // Outside a graph, because within one the driver may choose a slower copy engine.
  const Sampler plain_copy = [&] {
    const auto queue = [&] {
      Must(rig.device.Copy(dense.data() + bytes, dense.data(), bytes, rig.stream));
    };
    queue();
    return DeviceSeconds(rig.device, rig.stream, queue) * 1e6;
  };
  const auto [ours, plain] = Compare(copy_blocks, plain_copy, kRounds);

  for (int i = 0; i < kPairs; ++i) {
    const size_t plane = i % pool.planes().size();
    const auto page = rig.Download(pool.planes()[plane].At(pages[kPairs + i]), page_bytes);
    Require(std::equal(page.begin(), page.end(),
                       rig.OnHost(first_contents(plane) + pages[i] * page_bytes)),
            "a copied page holds wrong bytes");
  }
  return {ours, plain, "us"};
}

void AddWrite(Suite& suite, const std::string& name, double target, const WriteShape& shape) {
  suite.Add("write/" + name, RatioAtMost(target), Needs::kGpu,
            [shape](Context& context) { return MeasureWrite(RigOf(context), shape); });
}

void AddLayout(Suite& suite, const char* name, WriteShape shape) {
  const bool blocked = shape.cache.layout == DeviceLayout::kBlocked;
  for (const auto& [tokens, blocked_random] : {std::pair(42, 1.5), {256, 5.5}, {kMostTokens, 11}}) {
    for (const bool paged : {true, false}) {
      shape.tokens = tokens;
      shape.paged = paged;
      AddWrite(suite, absl::StrCat(name, "/", tokens, paged ? "/paged" : "/random"),
               !blocked ? 1.15
               : paged  ? 1.35
                        : blocked_random,
               shape);
    }
  }
}

void AddSmallShapes(Suite& suite) {
  constexpr int kShapes[][5] = {{21, 4, 64, 8, 512},
                                {42, 8, 64, 8, 1024},
                                {42, 8, 80, 16, 10000},
                                {42, 8, 120, 32, 10000},
                                {42, 8, 256, 8, 1024}};
  int number = 0;
  for (const auto& [tokens, heads, head_dim, page_size, pages] : kShapes) {
    ++number;
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
      AddWrite(suite, absl::StrCat("small/", number, "/", DTypeName(dtype)),
               number == 5 ? 2.2 : 1.5,
               {.cache = {1, heads, head_dim, head_dim, dtype, page_size, DeviceLayout::kBlocked},
                .pages = pages,
                .tokens = tokens});
    }
  }
}

const bool cache_kernel_registered = Register([](Suite& suite) {
  const auto with = [](DeviceLayout layout, DType dtype = DType::kBFloat16) {
    WriteShape shape;
    shape.cache.layout = layout;
    shape.cache.dtype = dtype;
    return shape;
  };
  AddLayout(suite, "token_major", with(DeviceLayout::kTokenMajor));
  AddLayout(suite, "head_major", with(DeviceLayout::kHeadMajor));
  AddLayout(suite, "mla",
            {.cache = {.kv_heads = 1, .head_dim = 512, .value_head_dim = 64}, .mla = true});
  AddLayout(suite, "fp8", with(DeviceLayout::kTokenMajor, DType::kFloat8E4M3));
  AddLayout(suite, "blocked", with(DeviceLayout::kBlocked));
  AddSmallShapes(suite);
  suite.Add("write/call", {}, Needs::kGpu, MeasureCall);
  suite.Add("copy_blocks", RatioAtMost(1.1), Needs::kGpu, MeasureCopyBlocks);
});

}  // namespace
}  // namespace kvtier::bench
