#include "transfer/topology.h"

#include <algorithm>
#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "host_pool/host_pool_state.h"
#include "host_pool/packed_layout.h"
#include "runtime/packed_format.h"

namespace kvtier::internal {
namespace {

StripSide SideOf(const PlaneView& view) {
  return {reinterpret_cast<uint64_t>(view.base), view.page_stride, view.token_stride};
}

PoolShape ShapeOf(const Pool& pool) {
  const int page_size = pool.geometry().page_size();
  PoolShape shape{.pages = pool.pages()};
  for (size_t i = 0; i < pool.planes().size(); ++i) {
    const PlaneView& view = pool.planes()[i];
    shape.contiguous_pages &=
        view.token_stride == pool.geometry().planes()[i].page_bytes / page_size;
    shape.linear_slots &= view.page_stride == view.token_stride * page_size;
  }
  return shape;
}

std::vector<uint64_t> NumbersOf(const std::vector<const std::byte*>& addresses) {
  std::vector<uint64_t> numbers;
  numbers.reserve(addresses.size());
  for (const std::byte* address : addresses) numbers.push_back(reinterpret_cast<uint64_t>(address));
  return numbers;
}

AddressRange ExtentOf(const PoolState& pool) {
  AddressRange all = PlaneExtent(pool.geometry, pool.memory, 0);
  for (int i = 1; i < std::ssize(pool.memory.planes); ++i) {
    const AddressRange plane = PlaneExtent(pool.geometry, pool.memory, i);
    all = {std::min(all.begin, plane.begin), std::max(all.end, plane.end)};
  }
  return all;
}

// `topology.planes` are in the geometry's order.
absl::Status PackPlanes(const KvGeometry& geometry, Topology& topology) {
  if (!topology.device.contiguous_pages) {
    return InvalidArgument(
        "the host pool is packed, which needs a device pool with no gaps between the rows of a "
        "page");
  }
  const PackedLayout layout = PackedLayout::Of(geometry);
  for (size_t i = 0; i < layout.planes.size(); ++i) {
    if (!layout.planes[i].packed) continue;
    PlanePair& plane = topology.planes[i];
    if ((plane.device.base | plane.device.page_stride) % packed::kDeviceAlignment != 0) {
      return InvalidArgument(
          "the host pool is packed, which needs the pages of the device pool's planes[", i,
          "] to start on multiples of ", packed::kDeviceAlignment, " bytes");
    }
    plane.unpacked_bytes = std::exchange(plane.page_bytes, layout.planes[i].head_bytes);
    plane.spill = layout.planes[i].spill;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Topology> Topology::Of(const DevicePool& device_pool, const HostPool& host_pool) {
  const KvGeometry& geometry = device_pool.geometry();
  if (device_pool.device() != host_pool.device()) {
    return InvalidArgument("the pools do not match: device_pool is on ",
                           device_pool.device().name(), ", and host_pool was made for ",
                           host_pool.device().name());
  }
  if (geometry != host_pool.geometry()) {
    return InvalidArgument("the pools do not match: device_pool has ", geometry.ToString(),
                           "; host_pool has ", host_pool.geometry().ToString());
  }
  const PoolState& device_state = *Access::Impl<Pool>(device_pool);
  Topology topology{
      .layers = geometry.layers(),
      .page_size = geometry.page_size(),
      .packed = host_pool.layout() == HostLayout::kPacked,
      .device = ShapeOf(device_pool),
      .host = ShapeOf(host_pool),
      .has_copy_engine = device_state.backend().info().has_copy_engine,
      .device_is_one_allocation = device_state.backend().IsOneAllocation(ExtentOf(device_state))};

  const bool moves_by_token = !topology.device.contiguous_pages || !topology.host.contiguous_pages;
  for (size_t i = 0; i < geometry.planes().size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[i];
    if (moves_by_token && spec.page_bytes % topology.page_size != 0) {
      return InvalidArgument("planes[", i, "].page_bytes is ", spec.page_bytes,
                             "; beside planes with gaps between their rows it must be a multiple "
                             "of page_size, ",
                             topology.page_size);
    }
    topology.token_rows &= spec.token_rows;
    topology.largest_plane_page_bytes =
        std::max(topology.largest_plane_page_bytes, spec.page_bytes);
    topology.planes.push_back({spec.layer, spec.page_bytes, SideOf(device_pool.planes()[i]),
                               SideOf(host_pool.planes()[i])});
  }
  if (topology.packed) KVTIER_RETURN_IF_ERROR(PackPlanes(geometry, topology));
  std::sort(topology.planes.begin(), topology.planes.end(),
            [](const PlanePair& a, const PlanePair& b) { return a.host.base < b.host.base; });
  topology.registration_ends = NumbersOf(StateOf(host_pool).pinning.ends);
  return topology;
}

Topology Topology::During(const Tenancy::Term& term) const {
  Topology topology = *this;
  topology.host.first_id = term.first_id;
  topology.host.pages = term.pages;
  topology.registration_ends = NumbersOf(term.registration_ends);
  return topology;
}

}  // namespace kvtier::internal
