#include "host_pool/packed_layout.h"

#include <algorithm>

#include "core/status.h"
#include "kvtier/host_pool.h"
#include "runtime/packed_format.h"

namespace kvtier {
namespace internal {
namespace {

// Part of the format. With a single tile, the mark would make a page grow by more than 2%.
constexpr int64_t kMinPackedPlaneBytes = 2 * int64_t{packed::kTileBytes};

bool IsPacked(const PlaneSpec& plane) {
  return plane.role != PlaneRole::kOther && plane.page_bytes >= kMinPackedPlaneBytes;
}

}  // namespace

absl::Status PackedLayout::Check(const KvGeometry& geometry) {
  if (geometry.dtype() != DType::kBFloat16) {
    return InvalidArgument("the packed layout is for bf16, but these pages are ",
                           DTypeName(geometry.dtype()));
  }
  if (std::ranges::none_of(geometry.planes(), IsPacked)) {
    return InvalidArgument("the packed layout needs a key, value or latent plane of at least ",
                           kMinPackedPlaneBytes, " bytes a page, and there is none in ",
                           geometry.ToString());
  }
  for (const PlaneSpec& plane : geometry.planes()) {
    if (plane.page_bytes % packed::kDeviceAlignment != 0) {
      return InvalidArgument("the packed layout needs planes of a multiple of ",
                             packed::kDeviceAlignment, " bytes a page, but one of layer ",
                             plane.layer, " has ", plane.page_bytes);
    }
  }
  return absl::OkStatus();
}

PackedLayout PackedLayout::Of(const KvGeometry& geometry) {
  PackedLayout layout;
  int64_t heads = 0;
  int64_t tails = 0;
  int64_t marks = 0;
  for (const PlaneSpec& spec : geometry.planes()) {
    Plane plane = {IsPacked(spec), heads, spec.page_bytes, {tails, marks}};
    if (plane.packed) {
      plane.head_bytes = packed::HeadBytes(spec.page_bytes);
      tails += packed::TailBytes(spec.page_bytes);
      marks += packed::Segments(spec.page_bytes) * packed::kMarkBytes;
    }
    heads += plane.head_bytes;
    layout.planes.push_back(plane);
  }
  for (Plane& plane : layout.planes) {
    plane.spill.tails += heads - plane.offset;
    plane.spill.marks += heads + tails - plane.offset;
  }
  layout.page_bytes = heads + tails + marks;
  return layout;
}

}  // namespace internal

absl::StatusOr<int64_t> PackedPageBytes(const KvGeometry& geometry) {
  KVTIER_RETURN_IF_ERROR(internal::PackedLayout::Check(geometry));
  return internal::PackedLayout::Of(geometry).page_bytes;
}

}  // namespace kvtier
