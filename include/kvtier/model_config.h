#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvtier/geometry.h"
#include "kvtier/model_geometry.h"

// From a Hugging Face config.json to layer groups. docs/models.md has the rules.
namespace kvtier {

struct ModelConfigOptions {
  int page_size = 16;
  // The result is what one of this many tensor-parallel ranks holds.
  int ranks = 1;
  // By default what the config's quantization asks for, or else the model's dtype.
  std::optional<DType> kv_dtype{};
  // Of recurrent state. A convolution's inputs always have the model's dtype.
  std::optional<DType> state_dtype{};
};

// Layers of one kind and shape make a group, and full groups come first. A key that may change the
// cache and is not understood is InvalidArgument, with its name and line.
absl::StatusOr<ModelGeometry> ParseModelConfig(std::string_view json,
                                               const ModelConfigOptions& options = {});

// `path` is a config.json, its folder, or "-" for standard input. An hf_quant_config.json beside a
// config.json is read too.
absl::StatusOr<ModelGeometry> ReadModelConfig(const std::string& path,
                                              const ModelConfigOptions& options = {});

}  // namespace kvtier
