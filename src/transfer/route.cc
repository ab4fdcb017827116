#include "transfer/route.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "core/arithmetic.h"
#include "runtime/packed_format.h"

namespace kvtier::internal {
namespace {

uint64_t BitsOf(const StripSide& side, bool uses_tokens) {
  return side.base | side.page_stride | (uses_tokens ? side.token_stride : 0);
}

// The largest power of two, up to 16, that divides all the numbers that were or-ed into `bits`.
int32_t AlignmentOf(uint64_t bits) {
  bits |= 16;
  return static_cast<int32_t>(bits & -bits);
}

// What crosses the link of so many bytes on the device.
int64_t OnLink(const PlanePair& plane, int64_t bytes) {
  return plane.packed() ? packed::HeadBytes(bytes) : bytes;
}

MoveList MoveListOf(const CheckedList& list, const PoolShape& pool, int page_size,
                    int item_tokens) {
  MoveList moved{.limit = static_cast<int32_t>(pool.pages * page_size / list.tokens_per_entry),
                 .is_int64 = list.on_device.is_int64()};
  if (item_tokens != page_size) {
    moved.addressing = list.tokens_per_entry == 1 ? Addressing::kSlots : Addressing::kTokensOfPages;
  }
  return moved;
}

}  // namespace

void Route::ListRuns(int64_t max_runs) {
  const int page_size = topology_.page_size;
  const bool direct = path_ == CopyPath::kDirect;
  const bool crosses_pages =
      unit_tokens_ == page_size ||
      (topology_.host.linear_slots && (!direct || topology_.device.linear_slots));
  const int stride = direct ? std::min(lists_.host.tokens_per_entry, lists_.device.tokens_per_entry)
                            : lists_.host.tokens_per_entry;
  const auto follows = [&](int32_t slot, int32_t expected) {
    return slot == expected && (crosses_pages || slot % page_size != 0);
  };
  for (int32_t first = 0, end = 0; first < lists_.tokens && std::ssize(runs_) <= max_runs;
       first = end) {
    const int32_t host = lists_.host.SlotAt(first);
    const int32_t device = direct ? lists_.device.SlotAt(first) : 0;
    do {
      end += stride;
    } while (end < lists_.tokens && follows(lists_.host.SlotAt(end), host + (end - first)) &&
             (!direct || follows(lists_.device.SlotAt(end), device + (end - first))));
    runs_.push_back({first / unit_tokens_, (end - first) / unit_tokens_, host, device});
  }
}

Route::Route(const Topology& topology, const CheckedLists& lists, Direction direction,
             CopyPath path, int64_t burst_bytes, int64_t max_runs)
    : topology_(topology),
      lists_(lists),
      direction_(direction),
      path_(path),
      burst_bytes_(burst_bytes) {
  const int page_size = topology.page_size;
  const bool host_pages =
      lists.host.tokens_per_entry == page_size && topology.host.contiguous_pages;
  if (host_pages && lists.device.tokens_per_entry == page_size &&
      topology.device.contiguous_pages) {
    item_tokens_ = page_size;
  }
  // A staged burst can gather tokens and still copy pages, provided that no page has to be cut.
  const bool stages_pages =
      path == CopyPath::kStaged && host_pages && topology.largest_plane_page_bytes <= burst_bytes;
  unit_tokens_ = stages_pages ? page_size : item_tokens_;
  units_ = lists.tokens / unit_tokens_;
  if (path != CopyPath::kMapped) ListRuns(max_runs);
}

std::optional<Route> Route::Make(const Topology& topology, const CheckedLists& lists,
                                 Direction direction, CopyPath path, int64_t burst_bytes,
                                 int64_t max_runs) {
  Route route(topology, lists, direction, path, burst_bytes, max_runs);
  if (std::ssize(route.runs_) > max_runs) return std::nullopt;
  return route;
}

int64_t Route::BytesOf(const PlanePair& plane, int tokens) const {
  return tokens == topology_.page_size ? plane.page_bytes : plane.page_bytes / topology_.page_size;
}

int64_t Route::UnpackedBytesOf(const PlanePair& plane, int tokens) const {
  return plane.packed() ? plane.unpacked_bytes : BytesOf(plane, tokens);
}

int64_t Route::UnitStride(const StripSide& side) const {
  return unit_tokens_ == topology_.page_size ? side.page_stride : side.token_stride;
}

bool Route::Continues(const Band& band, const PlanePair& plane) const {
  const StripSide& first = band.planes.front()->host;
  return path_ != CopyPath::kDirect && plane.host.base == first.base + band.unit_bytes &&
         plane.host.page_stride == first.page_stride && UnitStride(plane.host) == UnitStride(first);
}

std::vector<const PlanePair*> Route::PlanesOf(LayerRange layers) const {
  std::vector<const PlanePair*> planes;
  planes.reserve(topology_.planes.size());
  for (const PlanePair& plane : topology_.planes) {
    if (plane.layer >= layers.begin && plane.layer < layers.end) planes.push_back(&plane);
  }
  return planes;
}

// A bundle for each part of a plane whose unit is more than a burst holds.
void Route::AddColumns(const PlanePair* const& plane, std::vector<Bundle>& bundles) const {
  const int64_t bytes = UnpackedBytesOf(*plane, unit_tokens_);
  const int64_t step = burst_bytes_ - (plane->packed() ? burst_bytes_ % packed::kSegmentBytes : 0);
  for (int64_t column = 0; column < bytes; column += step) {
    const int64_t part = std::min(step, bytes - column);
    const int64_t on_link = OnLink(*plane, part);
    bundles.push_back({{{{&plane, 1}, on_link}}, on_link, part, column, /*units_per_burst=*/1});
  }
}

std::vector<Route::Bundle> Route::BundlesOf(const std::vector<const PlanePair*>& planes) const {
  std::vector<Bundle> bundles;
  bool open = false;  // whether the last bundle takes more planes
  for (const PlanePair* const& plane : planes) {
    const int64_t bytes = BytesOf(*plane, unit_tokens_);
    if (bytes > burst_bytes_) {
      AddColumns(plane, bundles);
      open = false;
      continue;
    }
    open = open && bundles.back().unit_bytes + bytes <= burst_bytes_;
    if (open && Continues(bundles.back().bands.back(), *plane)) {
      Band& band = bundles.back().bands.back();
      band = {{band.planes.data(), band.planes.size() + 1}, band.unit_bytes + bytes};
    } else {
      // Once a bundle can fill a burst, another band would only make its copies shorter.
      if (!open || bundles.back().unit_bytes * units_ >= burst_bytes_) bundles.emplace_back();
      bundles.back().bands.push_back({{&plane, 1}, bytes});
      open = true;
    }
    bundles.back().unit_bytes += bytes;
    bundles.back().unpacked_bytes += UnpackedBytesOf(*plane, unit_tokens_);
  }
  for (Bundle& bundle : bundles) {
    if (bundle.units_per_burst != 0) continue;
    const int64_t most = burst_bytes_ / bundle.unit_bytes;
    bundle.units_per_burst = DivideUp(units_, DivideUp(units_, most));
  }
  return bundles;
}

// A staging buffer holds the bundle's bands one after another, each as [unit][plane][bytes].
std::vector<Launch> Route::AddStrips(const Bundle& bundle, std::vector<Strip>& strips) const {
  struct SizedStrip {
    int64_t fragment_bytes;
    bool packed;
    Strip strip;
  };
  std::vector<SizedStrip> sized;
  uint64_t band_offset = 0;
  for (const Band& band : bundle.bands) {
    uint64_t offset = band_offset;
    for (const PlanePair* plane : band.planes) {
      const int64_t fragment =
          std::min(UnpackedBytesOf(*plane, item_tokens_), bundle.unpacked_bytes);
      sized.push_back(
          {fragment,
           plane->packed(),
           {plane->device, plane->host, {offset, band.unit_bytes, fragment}, plane->spill}});
      offset += BytesOf(*plane, unit_tokens_);
    }
    band_offset += band.unit_bytes * bundle.units_per_burst;
  }
  // The kernel takes one kind of fragment at a time.
  std::stable_sort(sized.begin(), sized.end(), [](const SizedStrip& a, const SizedStrip& b) {
    return std::tie(a.packed, a.fragment_bytes) < std::tie(b.packed, b.fragment_bytes);
  });

  // A plane that is cut in columns moves one unit a burst, so its staged strides do not matter, and
  // all its columns share a strip. That keeps the table to one strip a plane.
  if (bundle.column > 0) strips.pop_back();

  const int page_size = topology_.page_size;
  const bool by_token = item_tokens_ != page_size;
  std::vector<Launch> launches;
  for (const auto& [fragment_bytes, is_packed, strip] : sized) {
    if (launches.empty() || launches.back().args.fragment_bytes != fragment_bytes ||
        launches.back().args.packed != is_packed) {
      launches.push_back(
          {static_cast<int32_t>(strips.size()),
           {.to_device = direction_ == Direction::kLoad,
            .strips_adjacent =
                item_tokens_ == unit_tokens_ && bundle.bands.front().planes.size() > 1,
            .packed = is_packed,
            .page_size = page_size,
            .fragment_bytes = static_cast<int32_t>(fragment_bytes),
            .column = bundle.column,
            .alignment = AlignmentOf(fragment_bytes | bundle.column),
            .device = MoveListOf(lists_.device, topology_.device, page_size, item_tokens_),
            .host = MoveListOf(lists_.host, topology_.host, page_size, item_tokens_),
            .staged_addressing =
                item_tokens_ == unit_tokens_ ? Addressing::kPages : Addressing::kSlots}});
    }
    MoveArgs& args = launches.back().args;
    ++args.strip_count;
    args.alignment =
        AlignmentOf(args.alignment | BitsOf(strip.device, by_token) | BitsOf(strip.host, by_token) |
                    (path_ == CopyPath::kStaged ? BitsOf(strip.staged, false) : 0));
    strips.push_back(strip);
  }
  return launches;
}

void Route::AppendCopies(const Bundle& bundle, const Run& run, int64_t staged_unit,
                         std::vector<DmaCopy>& copies) const {
  const Divisor page_size(topology_.page_size);
  const Place host = PlaceOfSlot(run.host_slot, page_size);
  const Place device = PlaceOfSlot(run.device_slot, page_size);
  const bool direct = path_ == CopyPath::kDirect;
  uint64_t band_offset = 0;
  for (const Band& band : bundle.bands) {
    const PlanePair& first = *band.planes.front();
    AppendCopy({.device = direct ? AddressOf(first.device, device) + bundle.column
                                 : band_offset + staged_unit * band.unit_bytes,
                .host = AddressOf(first.host, host) + OnLink(first, bundle.column),
                .width = band.unit_bytes,
                .rows = run.units,
                .device_pitch = direct ? UnitStride(first.device) : band.unit_bytes,
                .host_pitch = UnitStride(first.host)},
               !direct || topology_.device_is_one_allocation, copies);
    band_offset += band.unit_bytes * bundle.units_per_burst;
  }
}

Estimate Route::EstimateFor(LayerRange layers) const {
  const std::vector<const PlanePair*> planes = PlanesOf(layers);
  const int64_t run_count = path_ == CopyPath::kMapped ? units_ : std::ssize(runs_);
  Estimate estimate{.piece_bytes = std::numeric_limits<int64_t>::max()};
  int64_t bytes = 0;
  std::vector<DmaCopy> copies;
  for (const Bundle& bundle : BundlesOf(planes)) {
    const int64_t units = std::min(units_ / run_count, bundle.units_per_burst);
    copies.clear();
    AppendCopies(bundle, {.units = static_cast<int32_t>(units)}, 0, copies);
    estimate.copies +=
        std::ssize(copies) * std::max(run_count, DivideUp(units_, bundle.units_per_burst));
    for (const DmaCopy& copy : copies)
      estimate.piece_bytes = std::min(estimate.piece_bytes, copy.width);
    bytes += bundle.unit_bytes * units_;
  }
  estimate.mean_copy_bytes = bytes / estimate.copies;
  return estimate;
}

void Route::AddBursts(LayerRange layers, Plan& plan) const {
  const int items_per_unit = unit_tokens_ / item_tokens_;
  const std::vector<const PlanePair*> planes = PlanesOf(layers);
  for (const Bundle& bundle : BundlesOf(planes)) {
    std::vector<Launch> launches;
    if (path_ != CopyPath::kDirect) launches = AddStrips(bundle, plan.strips);
    auto run = runs_.begin();
    for (int64_t first = 0; first < units_; first += bundle.units_per_burst) {
      const int64_t end = std::min(first + bundle.units_per_burst, units_);
      Burst& burst = plan.bursts.emplace_back(
          Burst{path_, (end - first) * bundle.unpacked_bytes, {}, launches});
      for (Launch& launch : burst.launches) {
        launch.args.first_item = static_cast<int32_t>(first * items_per_unit);
        launch.args.item_count = static_cast<int32_t>((end - first) * items_per_unit);
      }
      for (int64_t unit = first; unit < end && run != runs_.end();) {
        const int32_t skipped = static_cast<int32_t>(unit - run->first_unit);
        const Run part = {
            .units = static_cast<int32_t>(std::min<int64_t>(run->units - skipped, end - unit)),
            .host_slot = run->host_slot + skipped * unit_tokens_,
            .device_slot = run->device_slot + skipped * unit_tokens_};
        AppendCopies(bundle, part, unit - first, burst.copies);
        unit += part.units;
        if (skipped + part.units == run->units) ++run;
      }
      SplitAtRegistrations(topology_.registration_ends, burst.copies);
    }
  }
  plan.bursts.back().completes_layers = layers.end;
}

}  // namespace kvtier::internal
