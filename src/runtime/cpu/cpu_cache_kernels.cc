#include "runtime/cpu/cpu_cache_kernels.h"

#include <bit>
#include <cstring>

#include "runtime/small_floats.h"

namespace kvtier::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

// Elements at even distances in the rows and in the cache.
struct Stretch {
  std::byte* row;
  int64_t row_stride;
  std::byte* cache;
  int64_t cache_stride;
  int64_t elements;
  float scale;
};

template <typename Element>
void CopyStretch(const SlotArgs& args, Stretch at) {
  const bool write = args.direction == SlotDirection::kWrite;
  std::byte* to = write ? at.cache : at.row;
  const std::byte* from = write ? at.row : at.cache;
  const int64_t to_stride = write ? at.cache_stride : at.row_stride;
  const int64_t from_stride = write ? at.row_stride : at.cache_stride;
  if (to_stride == sizeof(Element) && from_stride == sizeof(Element)) {
    std::memmove(to, from, at.elements * sizeof(Element));
    return;
  }
  for (int64_t i = 0; i < at.elements; ++i) {
    std::memmove(to + i * to_stride, from + i * from_stride, sizeof(Element));
  }
}

// `Element` is an element of the rows.
template <typename Element>
void ConvertStretch(const SlotArgs& args, Stretch at) {
  for (int64_t i = 0; i < at.elements; ++i) {
    std::byte* in_row = at.row + i * at.row_stride;
    auto& code = reinterpret_cast<uint8_t&>(at.cache[i * at.cache_stride]);
    Element element;
    if (args.direction == SlotDirection::kWrite) {
      std::memcpy(&element, in_row, sizeof(element));
      code = Quantize(element, args.rows_dtype, args.cache_dtype, at.scale);
    } else {
      element = Dequantize(code, args.cache_dtype, args.rows_dtype, at.scale);
      std::memcpy(in_row, &element, sizeof(element));
    }
  }
}

using StretchMover = void (*)(const SlotArgs&, Stretch);

StretchMover ChooseMover(const SlotArgs& args) {
  const int bytes = DTypeBytes(args.rows_dtype);
  if (args.rows_dtype != args.cache_dtype) {
    return bytes == 4 ? ConvertStretch<uint32_t> : ConvertStretch<uint16_t>;
  }
  return bytes == 4   ? CopyStretch<uint32_t>
         : bytes == 2 ? CopyStretch<uint16_t>
                      : CopyStretch<uint8_t>;
}

// `element_stride` is the distance in the cache between a unit's elements, or 0 if they touch.
void MoveRow(const SlotArgs& args, const SlotSide& side, int64_t element_stride, uint32_t token,
             uint32_t slot) {
  const StretchMover move = ChooseMover(args);
  const int cache_bytes = DTypeBytes(args.cache_dtype);
  const int64_t row_stride = side.row_unit_stride / args.unit_elements;
  int64_t cache_stride = element_stride != 0 ? element_stride : cache_bytes;
  // A stretch is a group, or the whole head if its groups continue each other.
  const uint32_t head_units = side.head_units.value();
  uint32_t stretch_units = side.group_units.value();
  if (stretch_units * args.unit_elements == 1) cache_stride = side.group_stride;
  if (side.group_stride == cache_stride * stretch_units * args.unit_elements) {
    stretch_units = head_units;
  }

  const int64_t slot_offset = side.SlotOffset(slot, args.page_size);
  for (uint32_t head = 0; head < side.units / head_units; ++head) {
    for (uint32_t unit = 0; unit < head_units; unit += stretch_units) {
      move(args, {.row = side.InRows(token, head, unit),
                  .row_stride = row_stride,
                  .cache = side.InCache(head, unit, args.unit_elements * cache_bytes) + slot_offset,
                  .cache_stride = cache_stride,
                  .elements = int64_t{stretch_units} * args.unit_elements,
                  .scale = side.Scale(head)});
    }
  }
}

void CopyPage(const PageShape& shape, std::byte* base, PagePair pair) {
  for (int64_t row = 0; row < shape.rows; ++row, base += shape.row_stride) {
    std::memcpy(base + pair.destination * shape.page_stride, base + pair.source * shape.page_stride,
                shape.row_bytes);
  }
}

}  // namespace

void RunSlotKernel(const SlotArgs& args) {
  for (uint32_t token = 0; token < args.tokens; ++token) {
    const int64_t slot = LoadIndex(args.slots, args.slots_are_int64, token);
    if (slot >= args.slot_limit) {
      ReportFromHost({slot, static_cast<int32_t>(token), kSlotList}, args.fault);
    } else if (slot >= 0) {
      MoveRow(args, args.sides[0], 0, token, slot);
      MoveRow(args, args.sides[1], args.value_element_stride, token, slot);
    }
  }
}

void RunSlotLookup(const SlotLookupArgs& args) {
  for (int32_t row = 0; row < args.rows; ++row) args.slots[row] = SlotOfRow(args, row);
}

void RunPageCopy(const PageCopyArgs& args) {
  for (int32_t i = 0; i < args.pair_count; ++i) {
    PagePair pair;
    if (IndexFault fault; !FindPair(args, i, pair, fault)) {
      if (fault.list != 0) ReportFromHost(fault, args.fault);
      continue;
    }
    for (const PageCopyArgs::Group& group : absl::MakeSpan(args.groups, args.group_count)) {
      for (int plane = 0; plane < group.planes; ++plane) {
        CopyPage(group.shape, args.bases[group.first_plane + plane], pair);
      }
    }
  }
}

}  // namespace kvtier::internal
