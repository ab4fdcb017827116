#pragma once

#include "model_config/section.h"

namespace kvtier::internal {

inline constexpr char kNotCausal[] =
    "lets a token attend to later ones, so no prefix can be cached";

// Fails on a model whose cache of a prefix depends on more than the prefix, or is of a kind that
// layer groups do not describe.
void RefuseOtherModels(const Section& config);

// Which keys raise a doubt. Each level includes those before it.
enum class Doubt {
  kCache,      // those named for the cache: for a config around the text model's
  kStructure,  // those named for layers, heads, attention or state: where the code is known
  kAll,        // all that are not known to leave the cache alone
};

// Fails on a key that is set, that nobody has read, and that raises a doubt.
void RefuseUnknownKeys(const Section& config, Doubt doubt);

}  // namespace kvtier::internal
