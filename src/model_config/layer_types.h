#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model_config/families.h"
#include "model_config/section.h"

namespace kvtier::internal {

// What a layer keeps. Tables spell a run of layers with these letters.
enum class LayerType : char {
  kFull = 'F',
  kIndexed = 'I',  // full, and read through a sparse index
  kSliding = 'S',
  kChunked = 'C',
  kRecurrent = 'R',
  kHybrid = 'H',         // full and recurrent
  kSlidingHybrid = 'W',  // sliding and recurrent
  kNothing = '-',
};

inline bool HasState(LayerType type) {
  return type == LayerType::kRecurrent || type == LayerType::kHybrid ||
         type == LayerType::kSlidingHybrid;
}

// One for each layer, without draft layers, and at least one even after an error.
std::vector<LayerType> ReadLayerTypes(const Section& config, const Family& family);

// The sliding window in tokens, unless it is unset or switched off.
std::optional<int> ReadWindow(const Section& config);

// The list under `key`, if any, cut to the model's `layers`. It may also cover the draft layers.
std::optional<std::vector<int>> ReadPerLayer(const Section& config, const std::string& key,
                                             int layers, int low, int high);

// For each layer, whether it has rotary embeddings, where a family leaves them out of some.
std::vector<int> ReadRopeLayers(const Section& config, int layers);

// For each layer, whether it makes index keys of its own, should it be an indexed one.
std::vector<bool> ReadIndexers(const Section& config, int layers);

// For each layer, the one whose KV it reads: itself, or an earlier one.
std::vector<int> ReadKvSources(const Section& config, const std::vector<LayerType>& types);

}  // namespace kvtier::internal
