#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "kvtier/geometry.h"
#include "kvtier/model_geometry.h"
#include "model_config/families.h"
#include "model_config/layer_types.h"
#include "model_config/section.h"

namespace kvtier::internal {

// What one layer keeps for each token, on all ranks together.
struct Attention {
  GroupKind kind = GroupKind::kFull;
  int window = 0;
  // Only the heads and the widths are set.
  std::variant<MhaShape, MlaShape> shape;
  // Of a token's key in a sparse index.
  int64_t index_bytes = 0;
};

// One for each of `types`, and nothing for a layer without attention.
std::vector<std::optional<Attention>> ReadAttention(const Section& config, const Family& family,
                                                    const std::vector<LayerType>& types,
                                                    DType model_dtype);

int ReadHiddenSize(const Section& config);
int ReadQueryHeads(const Section& config);
int ReadHeadDim(const Section& config, const Family& family);

}  // namespace kvtier::internal
