#include "kvtier/geometry.h"

#include <algorithm>
#include <utility>

#include "core/status.h"

namespace kvtier {
namespace {

using internal::CheckRange;
using internal::InvalidArgument;

// Small enough that heads * head_dim * bytes * page_size cannot overflow.
constexpr int kMaxDimension = 1 << 20;

absl::Status CheckPaging(DType dtype, int page_size) {
  if (DTypeBytes(dtype) == 0) {
    return InvalidArgument("dtype is ", static_cast<int>(dtype), ", which is no DType");
  }
  return CheckRange("page_size", page_size, 1, KvGeometry::kMaxPageSize);
}

const char* LayoutName(DeviceLayout layout) {
  switch (layout) {
    case DeviceLayout::kTokenMajor:
      return "token-major";
    case DeviceLayout::kHeadMajor:
      return "head-major";
    case DeviceLayout::kBlocked:
      return "blocked";
  }
  return nullptr;
}

}  // namespace

int DTypeBytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return 1;
  }
  return 0;
}

const char* DTypeName(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "fp32";
    case DType::kFloat16:
      return "fp16";
    case DType::kBFloat16:
      return "bf16";
    case DType::kFloat8E4M3:
      return "fp8_e4m3";
    case DType::kFloat8E5M2:
      return "fp8_e5m2";
  }
  return "unknown";
}

absl::StatusOr<KvGeometry> KvGeometry::Mha(const MhaShape& shape) {
  MhaShape full = shape;
  if (full.value_head_dim == 0) full.value_head_dim = full.head_dim;
  KVTIER_RETURN_IF_ERROR(CheckPaging(full.dtype, full.page_size));
  KVTIER_RETURN_IF_ERROR(CheckRange("layers", full.layers, 1, kMaxPlanes / 2));
  KVTIER_RETURN_IF_ERROR(CheckRange("kv_heads", full.kv_heads, 1, kMaxDimension));
  KVTIER_RETURN_IF_ERROR(CheckRange("head_dim", full.head_dim, 1, kMaxDimension));
  KVTIER_RETURN_IF_ERROR(CheckRange("value_head_dim", full.value_head_dim, 1, kMaxDimension));
  if (LayoutName(full.layout) == nullptr) {
    return InvalidArgument("layout is ", static_cast<int>(full.layout),
                           ", which is no DeviceLayout");
  }
  const int element_bytes = DTypeBytes(full.dtype);
  if (full.layout == DeviceLayout::kBlocked && full.head_dim * element_bytes % 16 != 0) {
    return InvalidArgument("head_dim is ", full.head_dim, "; the blocked layout in ",
                           DTypeName(full.dtype), " needs a multiple of ", 16 / element_bytes);
  }

  const int64_t bytes_per_dim = int64_t{full.page_size} * full.kv_heads * element_bytes;
  const bool rows = full.layout == DeviceLayout::kTokenMajor || full.page_size == 1;
  std::vector<PlaneSpec> planes;
  for (int layer = 0; layer < full.layers; ++layer) {
    planes.push_back({layer, bytes_per_dim * full.head_dim, rows, PlaneRole::kKey});
    planes.push_back({layer, bytes_per_dim * full.value_head_dim, rows, PlaneRole::kValue});
  }
  auto geometry = FromPlanes(std::move(planes), full.dtype, full.page_size);
  if (geometry.ok()) geometry->mha_ = full;
  return geometry;
}

absl::StatusOr<KvGeometry> KvGeometry::Mla(const MlaShape& shape) {
  KVTIER_RETURN_IF_ERROR(CheckPaging(shape.dtype, shape.page_size));
  KVTIER_RETURN_IF_ERROR(CheckRange("layers", shape.layers, 1, kMaxPlanes));
  KVTIER_RETURN_IF_ERROR(CheckRange("latent_dim", shape.latent_dim, 1, kMaxDimension));
  KVTIER_RETURN_IF_ERROR(CheckRange("rope_dim", shape.rope_dim, 0, kMaxDimension));

  const int64_t page_bytes =
      int64_t{shape.page_size} * (shape.latent_dim + shape.rope_dim) * DTypeBytes(shape.dtype);
  std::vector<PlaneSpec> planes;
  planes.reserve(shape.layers);
  for (int layer = 0; layer < shape.layers; ++layer) {
    planes.push_back({layer, page_bytes, true, PlaneRole::kLatent});
  }
  auto geometry = FromPlanes(std::move(planes), shape.dtype, shape.page_size);
  if (geometry.ok()) geometry->mla_ = shape;
  return geometry;
}

absl::StatusOr<KvGeometry> KvGeometry::FromPlanes(std::vector<PlaneSpec> planes, DType dtype,
                                                  int page_size) {
  KVTIER_RETURN_IF_ERROR(CheckPaging(dtype, page_size));
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of planes", planes.size(), 1, kMaxPlanes));
  KvGeometry geometry;
  for (size_t i = 0; i < planes.size(); ++i) {
    const PlaneSpec& plane = planes[i];
    const std::string name = absl::StrCat("planes[", i, "].");
    KVTIER_RETURN_IF_ERROR(CheckRange(name + "layer", plane.layer, 0, kMaxPlanes - 1));
    KVTIER_RETURN_IF_ERROR(CheckRange(name + "page_bytes", plane.page_bytes, 1, kMaxPageBytes));
    if (plane.token_rows && plane.page_bytes % page_size != 0) {
      return InvalidArgument(name, "page_bytes is ", plane.page_bytes,
                             "; with token_rows it must be a multiple of page_size, ", page_size);
    }
    geometry.page_bytes_ += plane.page_bytes;
  }
  KVTIER_RETURN_IF_ERROR(
      CheckRange("a page's size in bytes", geometry.page_bytes_, 1, kMaxPageBytes));

  std::stable_sort(planes.begin(), planes.end(),
                   [](const PlaneSpec& a, const PlaneSpec& b) { return a.layer < b.layer; });
  int next_layer = 0;
  for (const PlaneSpec& plane : planes) {
    if (plane.layer > next_layer) {
      return InvalidArgument("layer ", next_layer, " has no plane, but layer ", plane.layer,
                             " has");
    }
    next_layer = plane.layer + 1;
  }
  geometry.planes_ = std::move(planes);
  geometry.dtype_ = dtype;
  geometry.page_size_ = page_size;
  return geometry;
}

absl::StatusOr<KvGeometry> KvGeometry::WithSidePlanes(
    absl::Span<const PlaneSpec> side_planes) const {
  std::vector<PlaneSpec> planes = planes_;
  for (const PlaneSpec& plane : side_planes) {
    KVTIER_RETURN_IF_ERROR(CheckRange("a side plane's layer", plane.layer, 0, layers() - 1));
    planes.push_back(plane);
  }
  auto geometry = FromPlanes(std::move(planes), dtype_, page_size_);
  if (geometry.ok()) {
    geometry->mha_ = mha_;
    geometry->mla_ = mla_;
  }
  return geometry;
}

std::string KvGeometry::ToString() const {
  std::string text;
  if (mha_) {
    absl::StrAppend(&text, mha_->kv_heads, " ", LayoutName(mha_->layout), " heads of ",
                    mha_->head_dim, "/", mha_->value_head_dim, ", ");
  } else if (mla_) {
    absl::StrAppend(&text, "MLA ", mla_->latent_dim, "+", mla_->rope_dim, ", ");
  }
  absl::StrAppend(&text, layers(), " layers, ", planes_.size(), " planes, ", DTypeName(dtype_),
                  ", pages of ", page_size_, " tokens and ", page_bytes_, " bytes");
  return text;
}

}  // namespace kvtier
