#pragma once

#include <cstdint>
#include <optional>

#include "kvtier/geometry.h"
#include "model_config/attention.h"
#include "model_config/families.h"
#include "model_config/section.h"

namespace kvtier::internal {

// What one recurrent layer keeps for a sequence, on one rank, in elements.
struct RecurrentState {
  // The inputs that a convolution needs again: one step fewer than its kernel.
  int64_t convolution = 0;
  int64_t state = 0;
  // Of `state`, unless it is the model's.
  std::optional<DType> dtype{};
};

// `attention` is the same layer's, if it has any.
RecurrentState ReadRecurrentState(const Section& config, const Family& family,
                                  const std::optional<Attention>& attention, int ranks);

// Counts as understood the keys of the family's recurrent layers, in a model that has none.
void IgnoreRecurrentState(const Section& config, const Family& family);

}  // namespace kvtier::internal
