#include "kvtier/model_geometry.h"

#include <algorithm>
#include <numeric>
#include <string>
#include <utility>

#include "core/arithmetic.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::CheckRange;
using internal::InvalidArgument;

constexpr int64_t kMaxWindow = int64_t{1} << 30;

absl::Status CheckKind(const LayerGroup& group, const std::string& name) {
  KVTIER_RETURN_IF_ERROR(CheckRange(name + "kind", static_cast<int>(group.kind), 0,
                                    static_cast<int>(GroupKind::kRecurrent)));
  if (group.kind == GroupKind::kWindow || group.kind == GroupKind::kChunked) {
    return CheckRange(name + "window", group.window, 1, kMaxWindow);
  }
  if (group.window != 0) {
    return InvalidArgument(name, "window is ", group.window, "; a ", GroupKindName(group.kind),
                           " group has none");
  }
  if (group.kind == GroupKind::kRecurrent &&
      std::ranges::any_of(group.geometry.planes(), &PlaneSpec::token_rows)) {
    return InvalidArgument(name, "geometry has token rows; a recurrent group's page is one state");
  }
  return absl::OkStatus();
}

absl::Status CheckLayers(const LayerGroup& group, const std::string& name, int limit) {
  if (std::ssize(group.layers) != group.geometry.layers()) {
    return InvalidArgument(name, "layers names ", group.layers.size(), " layers; its geometry has ",
                           group.geometry.layers());
  }
  for (size_t i = 0; i < group.layers.size(); ++i) {
    KVTIER_RETURN_IF_ERROR(CheckRange(absl::StrCat(name, "layers[", i, "]"), group.layers[i],
                                      i == 0 ? 0 : group.layers[i - 1] + 1, limit - 1));
  }
  return absl::OkStatus();
}

}  // namespace

const char* GroupKindName(GroupKind kind) {
  switch (kind) {
    case GroupKind::kFull:
      return "full";
    case GroupKind::kWindow:
      return "window";
    case GroupKind::kChunked:
      return "chunked";
    case GroupKind::kRecurrent:
      return "recurrent";
  }
  return "unknown";
}

int64_t LayerGroup::FirstPage(int64_t position) const {
  int64_t token = 0;
  if (kind == GroupKind::kWindow) token = position - (window - 1);
  if (kind == GroupKind::kChunked && window > 0) token = position - position % window;
  if (kind == GroupKind::kRecurrent) token = position - 1;
  return std::max<int64_t>(0, token) / geometry.page_size();
}

int64_t LayerGroup::hit_pages() const {
  if (kind == GroupKind::kFull) return 0;
  return std::max<int64_t>(1, internal::DivideUp(window - 1, geometry.page_size()));
}

absl::StatusOr<ModelGeometry> ModelGeometry::Create(std::vector<LayerGroup> groups,
                                                    std::vector<SharedLayer> shared_layers,
                                                    int layers) {
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of groups", groups.size(), 1, kMaxGroups));
  KVTIER_RETURN_IF_ERROR(CheckRange("layers", layers, 0, kMaxLayers));
  const int limit = layers == 0 ? kMaxLayers : layers;
  ModelGeometry model;
  model.places_.resize(layers);
  const auto places_of = [&](int layer) -> std::vector<LayerPlace>& {
    if (layer >= model.layers()) model.places_.resize(layer + 1);
    return model.places_[layer];
  };
  for (int i = 0; i < std::ssize(groups); ++i) {
    LayerGroup& group = groups[i];
    const std::string name = absl::StrCat("groups[", i, "].");
    if (group.geometry.page_size() != groups[0].geometry.page_size()) {
      return InvalidArgument(name, "geometry has pages of ", group.geometry.page_size(),
                             " tokens, and groups[0]'s of ", groups[0].geometry.page_size(),
                             "; they must be equal");
    }
    if (group.layers.empty()) {
      group.layers.resize(group.geometry.layers());
      std::iota(group.layers.begin(), group.layers.end(), 0);
    }
    KVTIER_RETURN_IF_ERROR(CheckKind(group, name));
    KVTIER_RETURN_IF_ERROR(CheckLayers(group, name, limit));
    for (int own = 0; own < std::ssize(group.layers); ++own) {
      places_of(group.layers[own]).push_back({i, own});
    }
  }
  std::ranges::sort(shared_layers, {}, &SharedLayer::layer);
  for (const auto [layer, source] : shared_layers) {
    KVTIER_RETURN_IF_ERROR(CheckRange("a shared layer", layer, 1, limit - 1));
    KVTIER_RETURN_IF_ERROR(
        CheckRange(absl::StrCat("the source of layer ", layer), source, 0, layer - 1));
    if (!places_of(layer).empty()) {
      return InvalidArgument("layer ", layer, " shares layer ", source, ", but already has pages");
    }
    if (model.places_[source].empty()) {
      return InvalidArgument("layer ", layer, " shares layer ", source, ", which has no pages");
    }
    model.places_[layer] = model.places_[source];
  }
  model.groups_ = std::move(groups);
  model.shared_layers_ = std::move(shared_layers);
  return model;
}

absl::Span<const LayerPlace> ModelGeometry::PlacesOf(int layer) const {
  if (layer < 0 || layer >= layers()) return {};
  return places_[layer];
}

}  // namespace kvtier
