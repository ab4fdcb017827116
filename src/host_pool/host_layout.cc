#include "host_pool/host_layout.h"

#include "core/host_memory.h"
#include "core/status.h"
#include "host_pool/packed_layout.h"
#include "runtime/packed_format.h"

namespace kvtier {

const char* HostLayoutName(HostLayout layout) {
  switch (layout) {
    case HostLayout::kPageMajor:
      return "page_major";
    case HostLayout::kLayerFirst:
      return "layer_first";
    case HostLayout::kPageFirst:
      return "page_first";
    case HostLayout::kPageFirstDirect:
      return "page_first_direct";
    case HostLayout::kPacked:
      return "packed";
  }
  return "unknown";
}

namespace internal {
namespace {

// The planes of each section of memory. Whole pages have one section; other layouts have one for
// each layer's first plane (K), one for its second (V), and so on.
std::vector<std::vector<int>> Sections(HostLayout layout, const KvGeometry& geometry) {
  const absl::Span<const PlaneSpec> planes = geometry.planes();
  std::vector<std::vector<int>> sections;
  size_t section = 0;
  for (int i = 0; i < std::ssize(planes); ++i) {
    const bool same_layer = i > 0 && planes[i].layer == planes[i - 1].layer;
    section = same_layer && !HasWholePages(layout) ? section + 1 : 0;
    if (section == sections.size()) sections.emplace_back();
    sections[section].push_back(i);
  }
  return sections;
}

}  // namespace

absl::Status CheckLayout(HostLayout layout, const KvGeometry& geometry) {
  KVTIER_RETURN_IF_ERROR(
      CheckRange("layout", static_cast<int>(layout), 0, static_cast<int>(HostLayout::kPacked)));
  if (layout == HostLayout::kPacked) return PackedLayout::Check(geometry);
  if (layout != HostLayout::kPageFirst) return absl::OkStatus();
  for (const PlaneSpec& plane : geometry.planes()) {
    if (!plane.token_rows) {
      return InvalidArgument("layout is page_first, which needs token rows, but a plane of layer ",
                             plane.layer, " has none; use another layout");
    }
  }
  return absl::OkStatus();
}

bool HasWholePages(std::optional<HostLayout> layout) {
  return layout == HostLayout::kPageMajor || layout == HostLayout::kPacked;
}

int64_t HostPageBytes(std::optional<HostLayout> layout, const KvGeometry& geometry) {
  return layout == HostLayout::kPacked ? PackedLayout::Of(geometry).page_bytes
                                       : geometry.page_bytes();
}

absl::Status CheckAligned(HostLayout layout, const char* name, uint64_t bytes) {
  if (layout != HostLayout::kPacked || bytes % packed::kHostAlignment == 0) return absl::OkStatus();
  return InvalidArgument(name, " is ", bytes, "; the packed layout needs a multiple of ",
                         packed::kHostAlignment);
}

int64_t PaddedPageBytes(HostLayout layout, const KvGeometry& geometry) {
  const int64_t bytes = HostPageBytes(layout, geometry);
  return HasWholePages(layout) ? PageStride(bytes) : bytes;
}

std::vector<PlaneView> LayOut(HostLayout layout, const KvGeometry& geometry, std::byte* base,
                              int64_t pages, int64_t page_bytes) {
  const int page_size = geometry.page_size();
  std::vector<PlaneView> views(geometry.planes().size());
  const PackedLayout packed =
      layout == HostLayout::kPacked ? PackedLayout::Of(geometry) : PackedLayout();
  for (const std::vector<int>& section : Sections(layout, geometry)) {
    int64_t section_bytes = 0;  // for one page
    for (int i : section) section_bytes += geometry.planes()[i].page_bytes;
    int64_t offset = 0;
    for (int i : section) {
      const int64_t plane_bytes = geometry.planes()[i].page_bytes;
      const int64_t row = plane_bytes / page_size;
      switch (layout) {
        case HostLayout::kPageMajor:
          views[i] = {base + offset, page_bytes, row};
          break;
        case HostLayout::kLayerFirst:
          views[i] = {base + offset * pages, plane_bytes, row};
          break;
        case HostLayout::kPageFirst:
          views[i] = {base + offset / page_size, section_bytes, section_bytes / page_size};
          break;
        case HostLayout::kPageFirstDirect:
          views[i] = {base + offset, section_bytes, row};
          break;
        case HostLayout::kPacked:
          views[i] = {base + packed.planes[i].offset, page_bytes, row};
          break;
      }
      offset += plane_bytes;
    }
    base += section_bytes * pages;
  }
  return views;
}

}  // namespace internal
}  // namespace kvtier
