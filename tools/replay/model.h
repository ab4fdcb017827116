#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/model_config.h"

namespace kvtier::tools::replay {

// One rank's share of a model's cache.
struct Model {
  std::string name;
  ModelGeometry geometry;

  // A sequence of n tokens needs n times the first, min(n, window) times the second, and the third.
  int64_t full_bytes_per_token() const;
  int64_t window_bytes_per_token() const;
  int64_t state_bytes() const;
  // Of the longest window or chunk.
  int64_t window_tokens() const;

  // What "a page" means in flags and results: one of each group with tokens in it, or a state if
  // there is no such group.
  int64_t page_bytes() const;
};

// `model` is a built-in name, a Hugging Face config.json, its folder, or "-" for standard input.
absl::StatusOr<Model> LoadModel(const std::string& model, const ModelConfigOptions& options);

// The built-in names, for messages.
std::string BuiltInModels();

}  // namespace kvtier::tools::replay
