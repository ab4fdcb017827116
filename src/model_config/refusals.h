#pragma once

#include "model_config/section.h"

namespace kvtier::internal {

// Fails on a model whose cache of a prefix depends on more than the prefix, or is of a kind that
// layer groups do not describe.
void RefuseOtherModels(const Section& config);

// Which names raise a doubt. Each level includes those before it.
enum class Doubt {
  kCache,      // the cache itself: for a config around the text model's
  kMechanism,  // ways to keep or share it: for a family whose code is known
  kStructure,  // layers, heads and attention: for any other
};

// Fails on a key that nobody has read, and whose name says that it may change the cache.
void RefuseUnknownKeys(const Section& config, Doubt doubt);

}  // namespace kvtier::internal
