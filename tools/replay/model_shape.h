#pragma once

#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/geometry.h"

namespace kvtier::tools::replay {

// A model's KV cache, before it is split over ranks and cut into pages.
struct ModelShape {
  std::string name;
  std::variant<MhaShape, MlaShape> attention;
  // The bytes for each token and layer of a sparse-attention index, kept beside the KV.
  int64_t index_bytes = 0;
  // Where the replay departs from the real model.
  std::vector<std::string> warnings;

  // What one of `ranks` tensor-parallel ranks holds.
  absl::StatusOr<KvGeometry> Geometry(int ranks, int page_size) const;
};

// `model` is a built-in name, a Hugging Face config.json, its folder, or "-" for standard input.
absl::StatusOr<ModelShape> LoadModelShape(const std::string& model);

// The built-in names, for messages.
std::string BuiltInModels();

// Reads a Hugging Face config.json. Refuses a model with layers that keep something other than KV
// for each token.
absl::StatusOr<ModelShape> ReadModelConfig(const std::string& path);

}  // namespace kvtier::tools::replay
