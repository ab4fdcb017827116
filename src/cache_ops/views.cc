#include "cache_ops/views.h"

#include <algorithm>
#include <cstdlib>

#include "core/status.h"

namespace kvtier {
namespace internal {
namespace {

// Like CheckRange, but builds the name only on failure: this is on the path of every decode step.
absl::Status CheckField(absl::string_view name, const char* field, int64_t value, int64_t low,
                        int64_t high) {
  if (value >= low && value <= high) return absl::OkStatus();
  return CheckRange(absl::StrCat(name, ".", field), value, low, high);
}

template <typename View>
absl::Status CheckRowShape(absl::string_view name, const View& view) {
  if (DTypeBytes(view.dtype) == 0) {
    return InvalidArgument(name, ".dtype is ", static_cast<int>(view.dtype), ", which is no DType");
  }
  KVTIER_RETURN_IF_ERROR(CheckField(name, "heads", view.heads, 1, kMaxRowElements));
  return CheckField(name, "head_dim", view.head_dim, 0, kMaxRowElements / view.heads);
}

// Bounds the strides, so that no address overflows.
absl::Status CheckStrides(absl::string_view name, absl::Span<const Axis> axes, bool may_descend) {
  for (const Axis& axis : axes) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(axis.stride, std::max<int64_t>(axis.size, 1), &reach) ||
        reach > kMaxAllocationBytes || reach < (may_descend ? -kMaxAllocationBytes : 0)) {
      const int64_t most = kMaxAllocationBytes / std::max<int64_t>(axis.size, 1);
      return CheckField(name, axis.stride_name, axis.stride, may_descend ? -most : 0, most);
    }
  }
  return absl::OkStatus();
}

// Each dimension must reach past all those with smaller strides.
absl::Status CheckDistinct(absl::string_view name, absl::Span<Axis> axes) {
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return std::abs(a.stride) < std::abs(b.stride); });
  int64_t extent = 1;
  for (const Axis& axis : axes) {
    if (axis.size <= 1) continue;
    if (std::abs(axis.stride) < extent) {
      return InvalidArgument(name, ".", axis.stride_name, " is ", axis.stride,
                             ", so that elements overlap; it must be at least ", extent);
    }
    extent += (axis.size - 1) * std::abs(axis.stride);
  }
  return absl::OkStatus();
}

CacheView DenseView(void* data, int64_t pages, const MhaShape& shape, int head_dim,
                    int blocked_group) {
  CacheView view = {data, shape.dtype, pages, shape.page_size, shape.kv_heads, head_dim};
  // Unsigned, so that a shape too large to use wraps here and is refused where it is used.
  const uint64_t head_page = static_cast<uint64_t>(head_dim) * shape.page_size;
  view.page_stride = head_page * shape.kv_heads;
  view.token_stride = head_dim;
  view.head_stride = head_page;
  if (shape.layout == DeviceLayout::kTokenMajor) {
    view.token_stride = int64_t{shape.kv_heads} * head_dim;
    view.head_stride = head_dim;
  } else if (shape.layout == DeviceLayout::kBlocked) {
    view.token_stride = view.group = blocked_group;
    view.group_stride = int64_t{shape.page_size} * blocked_group;
  }
  return view;
}

}  // namespace

std::array<Axis, 4> PageAxes(const CacheView& view) {
  const bool grouped = view.group != 0;
  return {
      {{view.page_size, view.token_stride, "token_stride"},
       {view.heads, view.head_stride, "head_stride"},
       {grouped ? view.head_dim / view.group : 1, grouped ? view.group_stride : 0, "group_stride"},
       {grouped ? view.group : view.head_dim, 1, "data's innermost stride"}}};
}

absl::Status CheckPointer(Backend& backend, absl::string_view name, const void* data,
                          int alignment) {
  if (data == nullptr) return InvalidArgument(name, " has no data");
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    return InvalidArgument(name, " is not aligned to its elements of ", alignment, " bytes");
  }
  if (!backend.KernelsReach(data)) {
    return InvalidArgument(name, " is not in memory that ", backend.info().name, " can use");
  }
  return absl::OkStatus();
}

absl::Status CheckList(Backend& backend, absl::string_view name, IndexList list) {
  KVTIER_RETURN_IF_ERROR(CheckField(name, "size", list.size(), 0, INT32_MAX));
  if (list.size() == 0 || !list.on_device()) return absl::OkStatus();
  return CheckPointer(backend, name, list.data(), list.is_int64() ? 8 : 4);
}

absl::Status CheckRows(Backend& backend, absl::string_view name, const RowsView& view,
                       bool written) {
  KVTIER_RETURN_IF_ERROR(CheckRowShape(name, view));
  KVTIER_RETURN_IF_ERROR(CheckField(name, "tokens", view.tokens, 0, INT32_MAX));
  Axis axes[] = {{view.head_dim, view.element_stride, "element_stride"},
                 {view.heads, view.head_stride, "head_stride"},
                 {view.tokens, view.token_stride, "token_stride"}};
  KVTIER_RETURN_IF_ERROR(CheckStrides(name, axes, /*may_descend=*/true));
  if (view.tokens == 0 || view.head_dim == 0) return absl::OkStatus();
  if (written) KVTIER_RETURN_IF_ERROR(CheckDistinct(name, absl::MakeSpan(axes)));
  return CheckPointer(backend, name, view.data, DTypeBytes(view.dtype));
}

absl::Status CheckCache(Backend& backend, absl::string_view name, const CacheView& view) {
  KVTIER_RETURN_IF_ERROR(CheckRowShape(name, view));
  KVTIER_RETURN_IF_ERROR(
      CheckField(name, "page_size", view.page_size, 1, KvGeometry::kMaxPageSize));
  KVTIER_RETURN_IF_ERROR(CheckField(name, "pages", view.pages, 1, INT32_MAX / view.page_size));
  if (view.group < 0 || (view.group > 0 && view.head_dim % view.group != 0)) {
    return InvalidArgument(name, ".group is ", view.group, "; it must be 0 or divide head_dim, ",
                           view.head_dim);
  }
  const auto [tokens, heads, groups, elements] = PageAxes(view);
  Axis axes[] = {elements, groups, heads, tokens, {view.pages, view.page_stride, "page_stride"}};
  KVTIER_RETURN_IF_ERROR(CheckStrides(name, axes, /*may_descend=*/false));
  if (view.head_dim == 0) return absl::OkStatus();
  KVTIER_RETURN_IF_ERROR(CheckDistinct(name, absl::MakeSpan(axes)));
  return CheckPointer(backend, name, view.data, DTypeBytes(view.dtype));
}

absl::Status CheckPageTables(Backend& backend, absl::string_view name, const PageTablesView& view) {
  KVTIER_RETURN_IF_ERROR(CheckField(name, "sequences", view.sequences, 0, INT32_MAX));
  KVTIER_RETURN_IF_ERROR(CheckField(name, "max_pages", view.max_pages, 0, INT32_MAX));
  KVTIER_RETURN_IF_ERROR(
      CheckField(name, "page_size", view.page_size, 1, KvGeometry::kMaxPageSize));
  const Axis sequences = {view.sequences, view.sequence_stride, "sequence_stride"};
  KVTIER_RETURN_IF_ERROR(CheckStrides(name, {sequences}, /*may_descend=*/false));
  if (view.sequences == 0) return absl::OkStatus();
  const auto check = [&](const char* field, const int32_t* list) {
    return CheckPointer(backend, absl::StrCat(name, ".", field), list, sizeof(*list));
  };
  if (view.max_pages > 0) KVTIER_RETURN_IF_ERROR(check("pages", view.pages));
  if (view.first_tokens != nullptr)
    KVTIER_RETURN_IF_ERROR(check("first_tokens", view.first_tokens));
  return check("row_starts", view.row_starts);
}

absl::StatusOr<CacheView> ViewOfPool(const DevicePool& pool, int layer, PlaneRole role) {
  KVTIER_ASSIGN_OR_RETURN(const PlaneView plane, pool.View(layer, role));
  const KvGeometry& geometry = pool.geometry();
  MhaShape shape = {.kv_heads = 1, .dtype = geometry.dtype(), .page_size = geometry.page_size()};
  if (geometry.mha()) {
    shape = *geometry.mha();
  } else {
    shape.head_dim = geometry.mla()->latent_dim + geometry.mla()->rope_dim;
  }
  CacheView view = role == PlaneRole::kValue ? CacheView::Values(plane.base, pool.pages(), shape)
                                             : CacheView::Keys(plane.base, pool.pages(), shape);
  const int bytes = DTypeBytes(shape.dtype);
  const bool rows = shape.layout == DeviceLayout::kTokenMajor && shape.page_size > 1;
  if (plane.page_stride % bytes != 0 || (rows && plane.token_stride % bytes != 0)) {
    return InvalidArgument("the pool's strides, ", plane.page_stride, " and ", plane.token_stride,
                           ", are not multiples of its elements of ", bytes, " bytes");
  }
  view.page_stride = plane.page_stride / bytes;
  if (rows) view.token_stride = plane.token_stride / bytes;
  return view;
}

}  // namespace internal

CacheView CacheView::Keys(void* data, int64_t pages, const MhaShape& shape) {
  return internal::DenseView(data, pages, shape, shape.head_dim,
                             internal::kVectorBytes / std::max(DTypeBytes(shape.dtype), 1));
}

CacheView CacheView::Values(void* data, int64_t pages, const MhaShape& shape) {
  return internal::DenseView(data, pages, shape,
                             shape.value_head_dim != 0 ? shape.value_head_dim : shape.head_dim, 1);
}

}  // namespace kvtier
