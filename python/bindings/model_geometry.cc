// A model's layer groups.
#include "kvtier/model_geometry.h"

#include "arguments.h"
#include "docstrings.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

LayerGroup ReadLayerGroup(nb::handle group) {
  ExpectRecord("an entry of groups", group, "LayerGroup");
  const nb::object geometry = group.attr("geometry");
  if (!nb::isinstance<KvGeometry>(geometry)) {
    Refuse("geometry is ", nb::repr(geometry).c_str(), "; it must be a KvGeometry");
  }
  const int kind = Choose("kind", ReadText("kind", group.attr("kind")),
                          {"full", "window", "chunked", "recurrent"});
  return {nb::cast<KvGeometry>(geometry), static_cast<GroupKind>(kind),
          IntField<int64_t>(group, "window"), ReadInt32s("layers", group.attr("layers"))};
}

void ConstructModel(ModelGeometry* self, nb::handle group_list, nb::handle shared_layers,
                    int layers) {
  std::vector<LayerGroup> groups;
  for (const nb::handle group : ReadItems("groups", group_list)) {
    groups.push_back(ReadLayerGroup(group));
  }
  std::vector<SharedLayer> shared;
  if (!shared_layers.is_none()) {
    if (!nb::isinstance<nb::dict>(shared_layers)) {
      Refuse("shared_layers is ", nb::repr(shared_layers).c_str(),
             "; it must be a dict from a layer to its source");
    }
    for (const nb::handle item : shared_layers.attr("items")()) {
      const std::vector<int32_t> pair = ReadInt32s("an item of shared_layers", item);
      shared.push_back({pair[0], pair[1]});
    }
  }
  new (self) ModelGeometry(Check(ModelGeometry::Create(std::move(groups), shared, layers)));
}

nb::list GroupRecords(const ModelGeometry& self) {
  nb::list groups;
  for (const LayerGroup& group : self.groups()) {
    groups.append(Record("LayerGroup", {{"geometry", nb::cast(group.geometry, nb::rv_policy::copy)},
                                        {"kind", GroupKindName(group.kind)},
                                        {"window", group.window},
                                        {"layers", nb::tuple(ToList(group.layers))}}));
  }
  return groups;
}

nb::list Split(const ModelGeometry& self, nb::handle device_bytes, nb::handle host_bytes,
               int64_t sequence_tokens, int64_t step_tokens) {
  nb::list sizes;
  for (const GroupPages& pages :
       Check(self.Split({ReadBytes("device_bytes", device_bytes),
                         ReadBytes("host_bytes", host_bytes), sequence_tokens, step_tokens}))) {
    sizes.append(Record("GroupPages", {{"device", pages.device}, {"host", pages.host}}));
  }
  return sizes;
}

}  // namespace

void BindModelGeometry(nb::module_& module) {
  Class<ModelGeometry>(module, "ModelGeometry")
      .def("__init__", ConstructModel, "groups"_a, nb::kw_only(), "shared_layers"_a = nb::none(),
           "layers"_a = 0)
      .def_prop_ro("groups", GroupRecords)
      .def_prop_ro("shared_layers",
                   [](const ModelGeometry& self) {
                     nb::dict sources;
                     for (const SharedLayer& shared : self.shared_layers()) {
                       sources[nb::int_(shared.layer)] = shared.source;
                     }
                     return sources;
                   })
      .def_prop_ro("layers", &ModelGeometry::layers)
      .def_prop_ro("page_size", &ModelGeometry::page_size)
      .def(
          "places_of",
          [](const ModelGeometry& self, int layer) {
            nb::list places;
            for (const LayerPlace& place : self.PlacesOf(layer)) {
              places.append(nb::make_tuple(place.group, place.layer));
            }
            return places;
          },
          "layer"_a)
      .def("split", Split, nb::kw_only(), "device_bytes"_a = 0, "host_bytes"_a = 0,
           "sequence_tokens"_a = Budget().sequence_tokens, "step_tokens"_a = Budget().step_tokens)
      .def("__eq__", &ModelGeometry::operator==, nb::is_operator())
      .def("__hash__", &ModelGeometry::layers)
      .def("__repr__", [](const ModelGeometry& self) {
        return nb::str("<ModelGeometry of {} layers in {}>")
            .format(self.layers(), GroupRecords(self));
      });
}

}  // namespace kvtier::python
