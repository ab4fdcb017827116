#include "cache_ops/model.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace kvtier::test {
namespace {

// A type's values in the order of their codes, worked out from its definition.
class NumberLine {
 public:
  NumberLine(int exponent_bits, int mantissa_bits, uint32_t finite_codes, bool has_infinity,
             bool saturates)
      : sign_(1u << (exponent_bits + mantissa_bits)),
        finite_codes_(finite_codes),
        has_infinity_(has_infinity) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    // Infinity takes part in rounding as the value that its code would have.
    for (uint32_t code = 0; code < finite_codes + (saturates ? 0 : 1); ++code) {
      const int exponent = code >> mantissa_bits;
      const double fraction = std::ldexp(code % (1 << mantissa_bits), -mantissa_bits);
      values_.push_back(exponent == 0 ? std::ldexp(fraction, 1 - bias)
                                      : std::ldexp(1 + fraction, exponent - bias));
    }
  }

  float Value(uint32_t bits) const {
    const uint32_t code = bits % sign_;
    float value = has_infinity_ && code == finite_codes_ ? INFINITY : NAN;
    if (code < finite_codes_) value = values_[code];
    return bits >= sign_ ? -value : value;
  }

  uint32_t Nearest(float value) const {
    if (std::isnan(value)) return sign_ - 1;
    const double size = std::fabs(value);
    uint32_t code = std::upper_bound(values_.begin(), values_.end(), size) - values_.begin() - 1;
    if (code + 1 < values_.size()) {
      const double middle = (values_[code] + values_[code + 1]) / 2;
      if (size > middle || (size == middle && code % 2 == 1)) ++code;
    }
    return std::signbit(value) ? code + sign_ : code;
  }

 private:
  uint32_t sign_;
  uint32_t finite_codes_;
  bool has_infinity_;
  std::vector<double> values_;
};

const NumberLine& LineOf(DType dtype) {
  static const NumberLine fp16(5, 10, 31 * 1024, true, false);
  static const NumberLine bf16(8, 7, 255 * 128, true, false);
  static const NumberLine e4m3(4, 3, 127, false, true);
  static const NumberLine e5m2(5, 2, 31 * 4, true, true);
  if (DTypeBytes(dtype) == 2) return dtype == DType::kFloat16 ? fp16 : bf16;
  return dtype == DType::kFloat8E4M3 ? e4m3 : e5m2;
}

uint32_t BitsOf(DType dtype, float value) {
  if (dtype != DType::kFloat32) return LineOf(dtype).Nearest(value);
  return std::isnan(value) ? 0x7FFFFFFF : std::bit_cast<uint32_t>(value);
}

// One element of a tensor, in the expectation.
struct Element {
  template <typename Tensor>
  Element(const Tensor& tensor, int64_t index)
      : memory(tensor.memory),
        dtype(tensor.view.dtype),
        offset(static_cast<std::byte*>(tensor.view.data) - memory->data() +
               index * DTypeBytes(dtype)) {}

  uint32_t Get() const {
    uint32_t bits = 0;
    memory->Read(offset, &bits, DTypeBytes(dtype));
    return bits;
  }
  void Set(uint32_t bits) const { memory->Expect(offset, &bits, DTypeBytes(dtype)); }

  Memory* memory;
  DType dtype;
  int64_t offset;
};

template <typename Visit>
void ForEachElement(const Rows& rows, const Cache& cache, const Indices& slots,
                    const std::vector<float>& scales, Visit visit) {
  const RowsView& view = rows.view;
  const int page_size = cache.view.page_size;
  for (int64_t i = 0; i < slots.size(); ++i) {
    if (slots[i] < 0 || slots[i] >= cache.view.pages * page_size) continue;
    for (int head = 0; head < view.heads; ++head) {
      for (int d = 0; d < view.head_dim; ++d) {
        visit(Element(rows,
                      i * view.token_stride + head * view.head_stride + d * view.element_stride),
              Element(cache, cache.index(slots[i] / page_size, slots[i] % page_size, head, d)),
              scales.empty() ? 1.0f : scales[head % scales.size()]);
      }
    }
  }
}

// Strides for dimensions of these sizes, the first of which is innermost.
Indices ScrambledStrides(const Indices& sizes, int grain, std::mt19937& random) {
  Indices order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin() + 1, order.end(), random);
  Indices strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t dimension : order) {
    strides[dimension] = stride;
    stride = stride * sizes[dimension] + (random() % 3 == 0 ? grain : 0);
  }
  if (stride * 4 + 256 > kScrambledBytes) throw std::logic_error("the shape is too large");
  return strides;
}

}  // namespace

Memory::Memory(const Device& device, Stream stream, int64_t bytes)
    : device_(device), stream_(stream), buffer_(Must(device.Allocate(bytes + 2 * kGuardBytes))) {
  static std::atomic<uint64_t> next_seed = 0;
  background_ = RandomBytes(kChunkBytes, ++next_seed);
  changed_chunks_.resize(buffer_.size() / kChunkBytes + 1);
  Upload(device, buffer_.data(), background_.data(), std::min(kChunkBytes, buffer_.size()), stream);
  for (int64_t done = kChunkBytes; done < buffer_.size(); done *= 2) {
    Must(device.Copy(buffer_.data() + done, buffer_.data(), std::min(done, buffer_.size() - done),
                     stream));
  }
  if (device.is_cuda()) {
    window_ = Must(device.AllocatePinned(std::min(buffer_.size(), 128 * kChunkBytes)));
  }
}

const Bytes& Memory::Chunk(int64_t index) const {
  return changed_chunks_.at(index).empty() ? background_ : changed_chunks_[index];
}

void Memory::Read(int64_t offset, void* to, int64_t bytes) const {
  for (int64_t done = 0, part = 0; done < bytes; done += part) {
    const auto [chunk, start] = std::div(kGuardBytes + offset + done, kChunkBytes);
    part = std::min(bytes - done, kChunkBytes - start);
    std::memcpy(static_cast<uint8_t*>(to) + done, &Chunk(chunk)[start], part);
  }
}

void Memory::Expect(int64_t offset, const void* from, int64_t bytes) {
  for (int64_t done = 0, part = 0; done < bytes; done += part) {
    const auto [chunk, start] = std::div(kGuardBytes + offset + done, kChunkBytes);
    part = std::min(bytes - done, kChunkBytes - start);
    if (changed_chunks_.at(chunk).empty()) changed_chunks_[chunk] = background_;
    std::memcpy(&changed_chunks_[chunk][start], static_cast<const uint8_t*>(from) + done, part);
  }
}

void Memory::Put(int64_t offset, const void* from, int64_t bytes) {
  Expect(offset, from, bytes);
  Upload(device_, data() + offset, from, bytes, stream_);
}

::testing::AssertionResult Memory::AsExpected(std::optional<int64_t> bytes) {
  const int64_t end = bytes ? *bytes + 2 * kGuardBytes : buffer_.size();
  const int64_t piece = device_.is_cuda() ? window_.size() : end;
  for (int64_t first = 0; first < end; first += piece) {
    const int64_t size = std::min(piece, end - first);
    if (device_.is_cuda())
      Must(device_.Copy(window_.data(), buffer_.data() + first, size, stream_));
    Must(device_.Synchronize(stream_));
    for (int64_t at = 0; at < size; at += kChunkBytes) {
      const uint8_t* actual = (device_.is_cuda() ? window_ : buffer_).as<uint8_t>() + at;
      const uint8_t* expected = Chunk((first + at) / kChunkBytes).data();
      const int64_t part = std::min(kChunkBytes, size - at);
      if (std::memcmp(actual, expected, part) == 0) continue;
      const auto [got, wanted] = std::mismatch(actual, actual + part, expected);
      return ::testing::AssertionFailure() << "byte " << first + at + (got - actual) - kGuardBytes
                                           << " is " << int{*got} << ", not " << int{*wanted};
    }
  }
  return ::testing::AssertionSuccess();
}

Rows FusedRows(Memory& memory, int slice, DType dtype, int64_t tokens, int heads, int head_dim) {
  Rows rows = {&memory,
               RowsView::Dense(memory.data() + slice * heads * head_dim * DTypeBytes(dtype), dtype,
                               tokens, heads, head_dim)};
  rows.view.token_stride *= 3;
  return rows;
}

int64_t DenseBytes(int64_t pages, const MhaShape& shape) {
  return pages * shape.page_size * shape.kv_heads * shape.head_dim * DTypeBytes(shape.dtype);
}

Cache DenseCache(Memory& memory, PlaneRole role, int64_t pages, const MhaShape& shape) {
  const bool is_value = role == PlaneRole::kValue;
  const int64_t size =
      is_value && shape.value_head_dim != 0 ? shape.value_head_dim : shape.head_dim;
  const int64_t x = 16 / DTypeBytes(shape.dtype);
  const auto index = [=](int64_t page, int64_t token, int64_t head, int64_t d) {
    const int64_t heads = shape.kv_heads;
    const int64_t tokens = shape.page_size;
    if (shape.layout == DeviceLayout::kTokenMajor) {
      return ((page * tokens + token) * heads + head) * size + d;
    }
    if (shape.layout == DeviceLayout::kHeadMajor) {
      return ((page * heads + head) * tokens + token) * size + d;
    }
    if (is_value) return ((page * heads + head) * size + d) * tokens + token;
    return (((page * heads + head) * (size / x) + d / x) * tokens + token) * x + d % x;
  };
  return {&memory, (is_value ? CacheView::Values : CacheView::Keys)(memory.data(), pages, shape),
          index, true};
}

Cache Columns(const Cache& cache, int first, int count) {
  Cache part = {cache.memory, cache.view,
                [=](int64_t page, int64_t token, int64_t head, int64_t d) {
                  return cache.index(page, token, head, first + d);
                }};
  part.view.head_dim = count;
  return part;
}

Rows ScrambledRows(Memory& memory, RowsView shape, int grain, std::mt19937& random) {
  const int64_t spacing = grain == 1 ? 1 + random() % 2 : 1;
  const Indices strides =
      ScrambledStrides({shape.head_dim * spacing, shape.heads, shape.tokens}, grain, random);
  shape.element_stride = spacing;
  shape.head_stride = strides[1];
  shape.token_stride = strides[2];
  int64_t first = random() % 4 * grain;
  if (random() % 4 == 0) {
    first += (shape.tokens - 1) * shape.token_stride;
    shape.token_stride = -shape.token_stride;
  }
  shape.data = memory.data() + first * DTypeBytes(shape.dtype);
  return {&memory, shape};
}

Cache ScrambledCache(Memory& memory, CacheView shape, int grain, std::mt19937& random) {
  const int64_t run = shape.group != 0 ? shape.group : shape.head_dim;
  const Indices strides = ScrambledStrides(
      {run, shape.head_dim / run, shape.heads, shape.page_size, shape.pages}, grain, random);
  shape.group_stride = strides[1];
  shape.head_stride = strides[2];
  shape.token_stride = strides[3];
  shape.page_stride = strides[4];
  shape.data = memory.data() + random() % 4 * grain * DTypeBytes(shape.dtype);
  return {&memory, shape, [=](int64_t page, int64_t token, int64_t head, int64_t d) {
            return d % run + d / run * strides[1] + head * strides[2] + token * strides[3] +
                   page * strides[4];
          }};
}

Indices Distinct(int64_t count, int64_t limit, std::mt19937& random) {
  Indices all(limit);
  std::iota(all.begin(), all.end(), 0);
  for (int64_t i = 0; i < count; ++i) std::swap(all[i], all[i + random() % (limit - i)]);
  all.resize(count);
  return all;
}

Indices PagedSlots(int64_t count, int64_t pages, int page_size, std::mt19937& random) {
  const Indices order = Distinct(pages, pages, random);
  Indices slots;
  for (int64_t i = page_size / 2; slots.size() < count; ++i) {
    slots.push_back(order.at(i / page_size) * page_size + i % page_size);
  }
  return slots;
}

float ValueOf(DType dtype, uint32_t bits) {
  return dtype == DType::kFloat32 ? std::bit_cast<float>(bits) : LineOf(dtype).Value(bits);
}

void ExpectWrite(const Rows& rows, const Cache& cache, const Indices& slots,
                 const std::vector<float>& scales) {
  ForEachElement(rows, cache, slots, scales, [](Element from, Element to, float scale) {
    to.Set(from.dtype == to.dtype ? from.Get()
                                  : BitsOf(to.dtype, ValueOf(from.dtype, from.Get()) / scale));
  });
}

void ExpectGather(const Rows& rows, const Cache& cache, const Indices& slots,
                  const std::vector<float>& scales) {
  ForEachElement(rows, cache, slots, scales, [](Element to, Element from, float scale) {
    to.Set(from.dtype == to.dtype ? from.Get()
                                  : BitsOf(to.dtype, ValueOf(from.dtype, from.Get()) * scale));
  });
}

void ExpectCopies(const Cache& cache, const Indices& sources, const Indices& destinations) {
  const CacheView& view = cache.view;
  const int row = view.heads * view.head_dim;
  Bytes page(int64_t{view.page_size} * row * DTypeBytes(view.dtype));
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto element = [&](int64_t in_page, int64_t n) {
      return Element(cache,
                     cache.index(in_page, n / row, n % row / view.head_dim, n % view.head_dim));
    };
    const auto [low, high] = std::minmax(sources[i], destinations[i]);
    if (low < 0 || high >= view.pages) continue;
    if (cache.dense) {
      cache.memory->Read(element(sources[i], 0).offset, page.data(), page.size());
      cache.memory->Expect(element(destinations[i], 0).offset, page.data(), page.size());
      continue;
    }
    for (int64_t n = 0; n < int64_t{view.page_size} * row; ++n) {
      element(destinations[i], n).Set(element(sources[i], n).Get());
    }
  }
}

void CacheOpsFixture::SetUp() {
  OnEachDevice::SetUp();
  if (!IsSkipped()) ops_ = Must(CacheOps::Create(device()));
}

Memory& CacheOpsFixture::NewMemory(int64_t bytes) {
  return *memories_.emplace_back(std::make_unique<Memory>(device(), stream(), bytes));
}

Cache CacheOpsFixture::NewCache(PlaneRole role, int64_t pages, const MhaShape& shape) {
  MhaShape sized = shape;
  if (role == PlaneRole::kValue && shape.value_head_dim != 0) sized.head_dim = shape.value_head_dim;
  return DenseCache(NewMemory(DenseBytes(pages, sized)), role, pages, shape);
}

Rows CacheOpsFixture::NewRows(DType dtype, int64_t tokens, int heads, int head_dim) {
  Memory& memory = NewMemory(tokens * heads * head_dim * DTypeBytes(dtype));
  return {&memory, RowsView::Dense(memory.data(), dtype, tokens, heads, head_dim)};
}

IndexList CacheOpsFixture::OnDevice(const Indices& indices, bool as_int64) {
  if (as_int64) {
    lists_.push_back(ToDevice(device(), indices, stream()));
    return IndexList::OnDevice(lists_.back().as<int64_t>(), indices.size());
  }
  lists_.push_back(
      ToDevice(device(), std::vector<int32_t>(indices.begin(), indices.end()), stream()));
  return IndexList::OnDevice(lists_.back().as<int32_t>(), indices.size());
}

ScaleView CacheOpsFixture::OnDevice(const std::vector<float>& scales) {
  if (scales.empty()) return {};
  lists_.push_back(ToDevice(device(), scales, stream()));
  return {lists_.back().as<float>(), static_cast<int>(scales.size())};
}

void CacheOpsFixture::Write(const Rows& key, const Rows& value, const Cache& keys,
                            const Cache& values, const Indices& slots,
                            const std::vector<float>& key_scales,
                            const std::vector<float>& value_scales) {
  Must(ops().ReshapeAndCache(key.view, value.view, keys.view, values.view,
                             OnDevice(slots, random_() % 2 == 0), stream(),
                             {OnDevice(key_scales), OnDevice(value_scales)}));
  ExpectWrite(key, keys, slots, key_scales);
  ExpectWrite(value, values, slots, value_scales);
}

void CacheOpsFixture::Gather(const Rows& key, const Rows& value, const Cache& keys,
                             const Cache& values, const Indices& slots,
                             const std::vector<float>& key_scales,
                             const std::vector<float>& value_scales) {
  Must(ops().Gather(key.view, value.view, keys.view, values.view,
                    OnDevice(slots, random_() % 2 == 0), stream(),
                    {OnDevice(key_scales), OnDevice(value_scales)}));
  ExpectGather(key, keys, slots, key_scales);
  ExpectGather(value, values, slots, value_scales);
}

void CacheOpsFixture::Copy(const std::vector<Cache>& keys, const std::vector<Cache>& values,
                           const Indices& sources, const Indices& destinations, bool on_device) {
  const auto expect = [&](const std::vector<Cache>& caches) {
    std::vector<CacheView> views;
    for (const Cache& cache : caches) {
      ExpectCopies(cache, sources, destinations);
      views.push_back(cache.view);
    }
    return views;
  };
  const auto list = [&](const Indices& indices) {
    return on_device ? OnDevice(indices, random_() % 2 == 0) : IndexList(indices);
  };
  Must(ops().CopyBlocks(expect(keys), expect(values), list(sources), list(destinations), stream()));
}

::testing::AssertionResult CacheOpsFixture::AllAsExpected() {
  for (size_t i = 0; i < memories_.size(); ++i) {
    if (auto result = memories_[i]->AsExpected(); !result) return result << " in memory " << i;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace kvtier::test
