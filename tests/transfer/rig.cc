#include "transfer/rig.h"

#include <algorithm>
#include <cstring>

namespace kvtier::test {

Indices Sequence(int64_t first, int64_t count, int64_t stride) {
  Indices values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = first + i * stride;
  return values;
}

Indices SlotsOf(const Indices& pages, int page_size) {
  Indices slots;
  for (int64_t page : pages) {
    for (int token = 0; token < page_size; ++token) slots.push_back(page * page_size + token);
  }
  return slots;
}

KvGeometry SmallMha(int layers, int row_elements, int page_size) {
  return Must(KvGeometry::Mha(
      {.layers = layers, .kv_heads = 1, .head_dim = row_elements, .page_size = page_size}));
}

Mirror::Mirror(const Pool& pool, bool in_host_memory, Stream stream, uint64_t seed)
    : pool_(pool),
      directly_readable_(in_host_memory || !pool.device().is_cuda()),
      stream_(stream),
      begin_(pool.planes()[0].base) {
  const int page_size = pool.geometry().page_size();
  std::byte* end = begin_;
  for (size_t i = 0; i < pool.planes().size(); ++i) {
    const PlaneSpec& spec = pool.geometry().planes()[i];
    const int rows = spec.token_rows ? page_size : 1;
    begin_ = std::min(begin_, pool.planes()[i].base);
    end = std::max(end, pool.planes()[i].At(pool.pages() - 1, rows - 1) + spec.page_bytes / rows);
  }
  bytes_ = RandomBytes(end - begin_, seed);
  if (directly_readable_) {
    std::memcpy(begin_, bytes_.data(), bytes_.size());
  } else {
    Upload(pool.device(), begin_, bytes_.data(), end - begin_, stream);
  }
}

uint8_t* Mirror::At(int plane, int64_t page, int64_t token) {
  return bytes_.data() + (pool_.planes()[plane].At(page, token) - begin_);
}

void Mirror::Fill(const Indices& pages, uint8_t value) {
  Must(pool_.device().Synchronize(stream_));
  const int page_size = pool_.geometry().page_size();
  for (int plane = 0; plane < std::ssize(pool_.planes()); ++plane) {
    const int64_t row = pool_.geometry().planes()[plane].page_bytes / page_size;
    for (int64_t page : pages) {
      for (int token = 0; token < page_size; ++token) {
        std::memset(At(plane, page, token), value, row);
        if (directly_readable_) std::memset(pool_.planes()[plane].At(page, token), value, row);
      }
    }
  }
  if (!directly_readable_)
    Upload(pool_.device(), begin_, bytes_.data(), std::ssize(bytes_), stream_);
}

Buffer Mirror::Filler(uint8_t value) const {
  Buffer filler = Must(pool_.device().AllocatePinned(pool_.geometry().planes()[0].page_bytes));
  std::memset(filler.data(), value, filler.size());
  return filler;
}

void Mirror::QueueFill(const Indices& pages, const Buffer& filler, Stream stream) {
  for (int plane = 0; plane < std::ssize(pool_.planes()); ++plane) {
    for (int64_t page : pages) {
      std::memcpy(At(plane, page, 0), filler.data(), filler.size());
      Must(pool_.device().Copy(pool_.planes()[plane].At(page), filler.data(), filler.size(),
                               stream));
    }
  }
}

void Mirror::CopyFrom(const Mirror& source, const Indices& from, const Indices& to, IndexUnit unit,
                      LayerRange layers) {
  auto& origin = const_cast<Mirror&>(source);
  const int page_size = pool_.geometry().page_size();
  const Indices from_slots = unit == IndexUnit::kPages ? SlotsOf(from, page_size) : from;
  const Indices to_slots = unit == IndexUnit::kPages ? SlotsOf(to, page_size) : to;
  for (int plane = 0; plane < std::ssize(pool_.planes()); ++plane) {
    const PlaneSpec& spec = pool_.geometry().planes()[plane];
    if (spec.layer < layers.begin || spec.layer >= layers.end) continue;
    const int rows = spec.token_rows ? page_size : 1;
    for (size_t i = 0; i < from_slots.size(); i += page_size / rows) {
      std::memcpy(At(plane, to_slots[i] / page_size, to_slots[i] % page_size),
                  origin.At(plane, from_slots[i] / page_size, from_slots[i] % page_size),
                  spec.page_bytes / rows);
    }
  }
}

::testing::AssertionResult Mirror::Matches() const {
  if (!directly_readable_) {
    return SameBytes(Download(pool_.device(), begin_, std::ssize(bytes_), stream_), bytes_);
  }
  Must(pool_.device().Synchronize(stream_));
  if (std::memcmp(begin_, bytes_.data(), bytes_.size()) == 0) return ::testing::AssertionSuccess();
  const auto* actual = reinterpret_cast<const uint8_t*>(begin_);
  return SameBytes(Bytes(actual, actual + bytes_.size()), bytes_);
}

Bytes Mirror::Plane(int plane) const {
  const auto first = bytes_.begin() + (pool_.planes()[plane].base - begin_);
  return {first, first + pool_.pages() * pool_.planes()[plane].page_stride};
}

Rig::Rig(const DevicePool& device_pool, const HostPool& host_pool, Stream stream,
         const TransferEngineOptions& options)
    : device_pool(device_pool),
      host_pool(host_pool),
      stream(stream),
      device(device_pool, false, stream, 1),
      host(host_pool, true, stream, 2),
      engine(Must(TransferEngine::Create(device_pool, host_pool, options))) {}

Rig Rig::Make(const Device& device, Stream stream, const KvGeometry& geometry, int64_t pages,
              const TransferEngineOptions& options, HostLayout layout) {
  const DevicePool device_pool = Must(DevicePool::Create(device, geometry, {.pages = pages}));
  return {device_pool, Must(HostPool::Create(device_pool, {.ratio = 1, .layout = layout})), stream,
          options};
}

Transfer Rig::Backup(const Indices& from, const Indices& to) {
  host.CopyFrom(device, from, to, IndexUnit::kPages);
  return Must(engine.Backup(from, to, stream));
}

Transfer Rig::Load(const Indices& from, const Indices& to) {
  device.CopyFrom(host, from, to, IndexUnit::kPages);
  return Must(engine.Load(from, to, stream));
}

::testing::AssertionResult Rig::Matches() const {
  Must(device_pool.device().Synchronize());
  if (::testing::AssertionResult result = host.Matches(); !result)
    return result << " in the host pool";
  return device.Matches() << " in the device pool";
}

PlacedList::PlacedList(const Device& device, Stream stream, const Indices& values, bool on_device,
                       bool int32)
    : wide_(values), narrow_(values.begin(), values.end()) {
  if (!on_device) {
    list_ = int32 ? IndexList(narrow_) : IndexList(wide_);
  } else if (int32) {
    buffer_ = ToDevice(device, narrow_, stream);
    list_ = IndexList::OnDevice(buffer_.as<int32_t>(), std::ssize(values));
  } else {
    buffer_ = ToDevice(device, wide_, stream);
    list_ = IndexList::OnDevice(buffer_.as<int64_t>(), std::ssize(values));
  }
}

}  // namespace kvtier::test
