#include "cache_ops/slot_plan.h"

#include <algorithm>
#include <string>

#include "cache_ops/views.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

bool IsFp8(DType dtype) { return DTypeBytes(dtype) == 1; }
bool Converts(const SlotOperand& operand) { return operand.rows.dtype != operand.cache.dtype; }

std::string Describe(const char* name, const RowsView& view) {
  return absl::StrCat(name, " is ", view.tokens, " tokens of ", view.heads, " heads of ",
                      view.head_dim, " in ", DTypeName(view.dtype));
}

std::string Describe(const char* name, const CacheView& view) {
  return absl::StrCat(name, " is ", view.pages, " pages of ", view.page_size, " tokens of ",
                      view.heads, " heads of ", view.head_dim, " in ", DTypeName(view.dtype));
}

absl::Status CheckOperand(Backend& backend, SlotDirection direction, const SlotOperand& operand) {
  const RowsView& rows = operand.rows;
  const CacheView& cache = operand.cache;
  KVTIER_RETURN_IF_ERROR(
      CheckRows(backend, operand.rows_name, rows, direction == SlotDirection::kGather));
  KVTIER_RETURN_IF_ERROR(CheckCache(backend, operand.cache_name, cache));
  const auto mismatch = [&](const char* rule) {
    return InvalidArgument(Describe(operand.rows_name, rows), ", but ",
                           Describe(operand.cache_name, cache), "; ", rule);
  };
  if (rows.heads != cache.heads || rows.head_dim != cache.head_dim) {
    return mismatch("their heads must agree");
  }
  if (!Converts(operand)) return absl::OkStatus();
  if (IsFp8(rows.dtype) || !IsFp8(cache.dtype)) {
    return mismatch("they need one dtype, or an fp8 cache for fp16, bf16 or fp32 rows");
  }
  if (operand.scale.data == nullptr) return absl::OkStatus();
  if (operand.scale.count != 1 && operand.scale.count != rows.heads) {
    return InvalidArgument(operand.scale_name, ".count is ", operand.scale.count,
                           "; it must be 1 or the number of heads, ", rows.heads);
  }
  return CheckPointer(backend, operand.scale_name, operand.scale.data, sizeof(float));
}

absl::Status CheckTogether(const SlotOperand& key, const SlotOperand& value, IndexList slots) {
  if (key.rows.tokens != value.rows.tokens || key.rows.dtype != value.rows.dtype) {
    return InvalidArgument(Describe(key.rows_name, key.rows), ", but ",
                           Describe(value.rows_name, value.rows),
                           "; their tokens and dtypes must agree");
  }
  if (key.cache.pages != value.cache.pages || key.cache.page_size != value.cache.page_size ||
      key.cache.dtype != value.cache.dtype) {
    return InvalidArgument(Describe(key.cache_name, key.cache), ", but ",
                           Describe(value.cache_name, value.cache),
                           "; their pages and dtypes must agree");
  }
  if (key.rows.head_dim == 0) return InvalidArgument(key.rows_name, ".head_dim is 0");
  if (slots.size() > key.rows.tokens) {
    return InvalidArgument("slots has ", slots.size(), " entries, but ",
                           Describe(key.rows_name, key.rows));
  }
  if (slots.size() > 0 && !slots.on_device()) {
    return InvalidArgument("slots is a list in host memory; it must be IndexList::OnDevice");
  }
  return absl::OkStatus();
}

// The stride of a dimension with one entry is never used.
uint64_t UsedStride(int64_t size, int64_t stride) { return size > 1 ? stride : 0; }

// The largest power of two that is at most `most` and divides `bits`.
int Widest(uint64_t bits, int most) { return 1 << __builtin_ctzll(bits | most); }

// How many elements, up to `most`, one aligned access can take from the rows.
int UnitIn(const RowsView& rows, int most) {
  if (rows.head_dim == 0) return most;
  if (rows.element_stride != 1) return 1;
  const int bytes = DTypeBytes(rows.dtype);
  const uint64_t places = reinterpret_cast<uintptr_t>(rows.data) / bytes |
                          UsedStride(rows.tokens, rows.token_stride) |
                          UsedStride(rows.heads, rows.head_stride);
  // A unit wider than a vector is several accesses.
  const bool vector_aligned = places % (kVectorBytes / bytes) == 0;
  return Widest(rows.head_dim | (vector_aligned ? 0 : places), most);
}

int UnitIn(const CacheView& cache, int most) {
  if (cache.head_dim == 0) return most;
  const int adjacent = AdjacentElements(cache);
  return Widest(reinterpret_cast<uintptr_t>(cache.data) / DTypeBytes(cache.dtype) | adjacent |
                    UsedStride(cache.pages, cache.page_stride) |
                    UsedStride(cache.page_size, cache.token_stride) |
                    UsedStride(cache.heads, cache.head_stride) |
                    UsedStride(cache.head_dim / adjacent, cache.group_stride),
                most);
}

SlotSide PlanSide(const SlotOperand& operand, int unit_elements, bool tiled) {
  const RowsView& rows = operand.rows;
  const CacheView& cache = operand.cache;
  SlotSide side;
  if (rows.head_dim == 0) return side;
  const int row_bytes = DTypeBytes(rows.dtype);
  side.rows = static_cast<std::byte*>(rows.data);
  side.row_token_stride = rows.token_stride * row_bytes;
  side.row_head_stride = rows.head_stride * row_bytes;
  side.row_unit_stride = rows.element_stride * unit_elements * row_bytes;
  side.head_units = Divisor(rows.head_dim / unit_elements);
  side.units = rows.heads * side.head_units.value();

  const int cache_bytes = DTypeBytes(cache.dtype);
  side.cache = static_cast<std::byte*>(cache.data);
  side.page_skip = (cache.page_stride - cache.page_size * cache.token_stride) * cache_bytes;
  side.token_stride = cache.token_stride * cache_bytes;
  side.head_stride = cache.head_stride * cache_bytes;
  if (tiled) {
    side.group_stride = cache.group_stride * unit_elements * cache_bytes;
  } else if (AdjacentElements(cache) == cache.head_dim) {
    side.group_stride = unit_elements * cache_bytes;
  } else {
    side.group_stride = cache.group_stride * cache_bytes;
    side.group_units = Divisor(cache.group / unit_elements);
  }

  if (Converts(operand)) {
    side.scales = operand.scale.data;
    side.scale_stride = operand.scale.count == 1 ? 0 : 1;
  }
  return side;
}

}  // namespace

absl::StatusOr<SlotArgs> PlanSlots(Backend& backend, SlotDirection direction,
                                   const SlotOperand& key, const SlotOperand& value,
                                   IndexList slots) {
  KVTIER_RETURN_IF_ERROR(CheckOperand(backend, direction, key));
  KVTIER_RETURN_IF_ERROR(CheckOperand(backend, direction, value));
  KVTIER_RETURN_IF_ERROR(CheckList(backend, "slots", slots));
  KVTIER_RETURN_IF_ERROR(CheckTogether(key, value, slots));

  const int cache_bytes = DTypeBytes(key.cache.dtype);
  const int full = Converts(key) ? kConvertedElements : kVectorBytes / cache_bytes;
  int unit = std::min({UnitIn(key.rows, full), UnitIn(value.rows, full), UnitIn(key.cache, full)});
  const bool tiled = unit == full && AdjacentElements(value.cache) == 1;
  if (!tiled) unit = UnitIn(value.cache, unit);
  if (Converts(key) && unit != full) unit = 1;

  return SlotArgs{
      .slots = slots.data(),
      .tokens = static_cast<uint32_t>(slots.size()),
      .slot_limit = static_cast<uint32_t>(key.cache.pages * key.cache.page_size),
      .page_size = Divisor(key.cache.page_size),
      .slots_are_int64 = slots.is_int64(),
      .sides = {PlanSide(key, unit, false), PlanSide(value, unit, tiled)},
      .value_element_stride = tiled ? value.cache.group_stride * cache_bytes : 0,
      .direction = direction,
      .rows_dtype = key.rows.dtype,
      .cache_dtype = key.cache.dtype,
      .unit_elements = unit,
  };
}

absl::StatusOr<SlotLookupArgs> PlanSlotLookup(Backend& backend, const PageTablesView& tables,
                                              absl::Span<int64_t> slots) {
  KVTIER_RETURN_IF_ERROR(CheckPageTables(backend, "tables", tables));
  KVTIER_RETURN_IF_ERROR(
      CheckList(backend, "slots", IndexList::OnDevice(slots.data(), std::ssize(slots))));
  return SlotLookupArgs{.pages = tables.pages,
                        .row_starts = tables.row_starts,
                        .first_tokens = tables.first_tokens,
                        .sequence_stride = tables.sequence_stride,
                        .sequences = tables.sequences,
                        .max_pages = tables.max_pages,
                        .page_size = tables.page_size,
                        .rows = static_cast<int32_t>(slots.size()),
                        .slots = slots.data()};
}

}  // namespace kvtier::internal
