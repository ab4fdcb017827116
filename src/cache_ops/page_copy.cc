#include "cache_ops/page_copy.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "cache_ops/views.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// A view with gaps in several dimensions becomes several planes, up to this many in a call.
constexpr int64_t kMaxPieces = 1 << 16;

PagedPlanes::Plane MakePlane(std::byte* base, PageShape shape) {
  if (shape.rows == 1 || shape.row_stride == shape.row_bytes) {
    shape = {.page_stride = shape.page_stride, .row_bytes = shape.row_bytes * shape.rows};
  }
  shape.unit_bytes = 1 << __builtin_ctzll(reinterpret_cast<uintptr_t>(base) | shape.page_stride |
                                          shape.row_stride | shape.row_bytes | kVectorBytes);
  return {shape, base};
}

// Joins the dimensions that continue each other. The first of the four is then a run of adjacent
// elements, and the second is the longest of the others.
std::array<Axis, 4> JoinedAxes(const CacheView& view) {
  std::array<Axis, 4> axes = PageAxes(view);
  std::sort(axes.begin(), axes.end(),
            [](const Axis& a, const Axis& b) { return a.stride < b.stride; });
  std::array<Axis, 4> joined = {Axis{.size = 1, .stride = 1}};
  int last = 0;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    if (axis.stride == joined[last].size * joined[last].stride) {
      joined[last].size *= axis.size;
    } else {
      joined[++last] = axis;
    }
  }
  std::sort(joined.begin() + 1, joined.end(),
            [](const Axis& a, const Axis& b) { return a.size > b.size; });
  return joined;
}

absl::Status AddCache(Backend& backend, const std::string& name, const CacheView& view,
                      PagedPlanes& memory) {
  KVTIER_RETURN_IF_ERROR(CheckCache(backend, name, view));
  if (view.pages != memory.pages) {
    return InvalidArgument(name, " has ", view.pages, " pages, but key_caches[0] has ",
                           memory.pages);
  }
  if (view.head_dim == 0) return absl::OkStatus();
  const auto [run, rows, inner, outer] = JoinedAxes(view);
  if (memory.planes.size() + inner.size * outer.size > kMaxPieces) {
    return InvalidArgument("with ", name, " a page has more than ", kMaxPieces, " strided pieces");
  }
  const int bytes = DTypeBytes(view.dtype);
  const PageShape shape = {.page_stride = view.page_stride * bytes,
                           .row_stride = rows.stride * bytes,
                           .row_bytes = run.size * bytes,
                           .rows = rows.size};
  for (int64_t i = 0; i < outer.size; ++i) {
    for (int64_t j = 0; j < inner.size; ++j) {
      const int64_t offset = (i * outer.stride + j * inner.stride) * bytes;
      memory.planes.push_back(MakePlane(static_cast<std::byte*>(view.data) + offset, shape));
    }
  }
  return absl::OkStatus();
}

// Leaves out the pairs that copy a page to itself.
absl::StatusOr<std::vector<PagePair>> ReadHostPairs(const PairLists& lists, int64_t pages) {
  std::vector<PagePair> pairs;
  pairs.reserve(lists.count);
  for (int64_t i = 0; i < lists.count; ++i) {
    const int64_t source = lists.sources[i * lists.stride];
    const int64_t destination = lists.destinations[i * lists.stride];
    for (const auto& [role, page] : {std::pair("source", source), {"destination", destination}}) {
      if (page < 0 || page >= pages) {
        return CheckRange(absl::StrCat("the ", role, " of pair ", i), page, 0, pages - 1);
      }
    }
    if (source == destination) continue;
    pairs.push_back({static_cast<int32_t>(source), static_cast<int32_t>(destination)});
  }
  return pairs;
}

// True if a destination is named twice, as a source or a destination.
bool OrderMatters(absl::Span<const PagePair> pairs) {
  absl::flat_hash_map<int32_t, bool> written(2 * pairs.size());
  for (const PagePair& pair : pairs) {
    if (written[pair.source] || !written.emplace(pair.destination, true).second) return true;
  }
  return false;
}

// Gives `args` as many planes as it has room for, and returns the others.
absl::Span<const PagedPlanes::Plane> TakePlanes(absl::Span<const PagedPlanes::Plane> planes,
                                                PageCopyArgs& args) {
  args.group_count = 0;
  int taken = 0;
  for (; taken < planes.size() && taken < PageCopyArgs::kMaxPlanes; ++taken) {
    if (taken == 0 || planes[taken].shape != planes[taken - 1].shape) {
      if (args.group_count == PageCopyArgs::kMaxGroups) break;
      args.groups[args.group_count++] = {.shape = planes[taken].shape, .first_plane = taken};
    }
    ++args.groups[args.group_count - 1].planes;
    args.bases[taken] = planes[taken].base;
  }
  return planes.subspan(taken);
}

absl::Status LaunchOnPlanes(Backend& backend, absl::Span<const PagedPlanes::Plane> planes,
                            PageCopyArgs& args, Stream stream) {
  while (!planes.empty()) {
    planes = TakePlanes(planes, args);
    KVTIER_RETURN_IF_ERROR(backend.CopyPages(args, stream));
  }
  return absl::OkStatus();
}

template <typename Index>
IndexList WithoutFirst(IndexList list) {
  const Index* rest = static_cast<const Index*>(list.data()) + 1;
  return list.on_device() ? IndexList::OnDevice(rest, list.size() - 1)
                          : IndexList(absl::MakeConstSpan(rest, list.size() - 1));
}

}  // namespace

PagedPlanes PlanesOfPool(const DevicePool& pool) {
  const KvGeometry& geometry = pool.geometry();
  PagedPlanes memory = {.pages = pool.pages()};
  memory.planes.reserve(geometry.planes().size());
  for (size_t i = 0; i < geometry.planes().size(); ++i) {
    const PlaneSpec& spec = geometry.planes()[i];
    const PlaneView& view = pool.planes()[i];
    const int64_t rows = spec.token_rows ? geometry.page_size() : 1;
    memory.planes.push_back(
        MakePlane(view.base, {view.page_stride, view.token_stride, spec.page_bytes / rows, rows}));
  }
  return memory;
}

absl::StatusOr<PagedPlanes> PlanesOfCaches(Backend& backend, absl::Span<const CacheView> keys,
                                           absl::Span<const CacheView> values) {
  if (keys.empty() || (!values.empty() && values.size() != keys.size())) {
    return InvalidArgument("key_caches has ", keys.size(), " layers and value_caches ",
                           values.size(), "; the first needs some, and the second as many or none");
  }
  PagedPlanes memory = {.pages = keys[0].pages};
  for (const auto& [name, caches] : {std::pair("key_caches[", keys), {"value_caches[", values}}) {
    for (size_t i = 0; i < caches.size(); ++i) {
      KVTIER_RETURN_IF_ERROR(AddCache(backend, absl::StrCat(name, i, "]"), caches[i], memory));
    }
  }
  return memory;
}

absl::StatusOr<PairLists> PairsOfTwoLists(Backend& backend, IndexList sources,
                                          IndexList destinations) {
  KVTIER_RETURN_IF_ERROR(CheckList(backend, "sources", sources));
  KVTIER_RETURN_IF_ERROR(CheckList(backend, "destinations", destinations));
  if (sources.size() != destinations.size()) {
    return InvalidArgument("sources has ", sources.size(), " entries, but destinations has ",
                           destinations.size());
  }
  if (sources.size() > 0 && sources.on_device() != destinations.on_device()) {
    return InvalidArgument("sources and destinations must both be on the host or on the device");
  }
  return PairLists{sources, destinations, sources.size()};
}

absl::StatusOr<PairLists> PairsOfOneList(Backend& backend, IndexList pairs) {
  KVTIER_RETURN_IF_ERROR(CheckList(backend, "pairs", pairs));
  if (pairs.size() % 2 != 0) {
    return InvalidArgument("pairs has ", pairs.size(), " entries; it needs two for each pair");
  }
  if (pairs.size() == 0) return PairLists();
  return PairLists{pairs,
                   pairs.is_int64() ? WithoutFirst<int64_t>(pairs) : WithoutFirst<int32_t>(pairs),
                   pairs.size() / 2, 2};
}

absl::Status CopyPages(Backend& backend, PagedPlanes memory, const PairLists& lists,
                       IndexFault* fault, Stream stream) {
  if (lists.count == 0) return absl::OkStatus();
  // Layers may share a cache, and a chain of pairs must still go through it only once.
  std::vector<PagedPlanes::Plane>& planes = memory.planes;
  std::sort(planes.begin(), planes.end());
  planes.erase(std::unique(planes.begin(), planes.end()), planes.end());

  PageCopyArgs args;
  args.pages = memory.pages;
  if (lists.sources.on_device()) {
    args.pair_count = lists.count;
    args.sources = lists.sources.data();
    args.destinations = lists.destinations.data();
    args.sources_are_int64 = lists.sources.is_int64();
    args.destinations_are_int64 = lists.destinations.is_int64();
    args.list_stride = lists.stride;
    args.fault = fault;
    return LaunchOnPlanes(backend, planes, args, stream);
  }

  KVTIER_ASSIGN_OR_RETURN(const std::vector<PagePair> pairs, ReadHostPairs(lists, memory.pages));
  for (size_t first = 0; first < pairs.size(); first += PageCopyArgs::kMaxHostPairs) {
    const auto batch = absl::MakeConstSpan(pairs).subspan(first, PageCopyArgs::kMaxHostPairs);
    std::copy(batch.begin(), batch.end(), args.pairs);
    args.pair_count = batch.size();
    args.in_order = OrderMatters(batch);
    KVTIER_RETURN_IF_ERROR(LaunchOnPlanes(backend, planes, args, stream));
  }
  return absl::OkStatus();
}

}  // namespace kvtier::internal
