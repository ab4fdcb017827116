#pragma once

#include "absl/strings/string_view.h"

namespace kvtier::internal {

// What a family's code does when its config has no `layer_types`.
enum class LayerRule {
  kUniform,         // all layers have the window, if there is one
  kCycle,           // Family::cycle, over and over
  kListed,          // nothing that is known here: the list is needed
  kLateWindows,     // windows from `max_window_layers` on
  kEarlyWindows,    // windows in every other layer below `max_window_layers`
  kChunksWithRope,  // chunks where `no_rope_layers` has 1
  kWindowsWithoutRope,
  kAttentionListed,    // recurrent but for `attn_layer_indices` or `full_attn_idxs`
  kAttentionPeriodic,  // recurrent but for `attn_layer_period` and `attn_layer_offset`
  kHybridPeriodic,     // recurrent, and hybrid in the third layer and periodically after it
};

enum class Recurrence {
  kByKeys,  // whichever the config's keys describe
  kMamba,
  kMamba2,
  kGatedDelta,
  kKimiDelta,
  kLightning,
  kShortConvolution,
  kGatedLinearUnit,
  kRwkv,
  kMatrixLstm,
  kConvolvedQueries,  // Zaya's attention, which also delays half of V by a token
  kConvolvedKv,       // Inkling's convolutions of K, V and each sublayer's output
};

// Where a family's code departs from what its keys mean elsewhere.
enum class Quirk {
  kNone,
  kLastLayerFull,
  kGlobalHeads,        // that, and full layers have `global_head_dim`
  kDoubleWindowHeads,  // windows have twice the KV heads
  kDoubleWidth,        // attention works on twice `hidden_size`
  kDoubleLayers,       // each of `num_layers` has two attention layers
  kCycledLayers,       // the stack runs `H_cycles * (L_cycles + 1)` times
  kPlainIndex,         // index keys have the model's dtype, and only listed layers have them
  kNoRopeLayers,       // those layers keep no rotary part
  kStatedInnerWidth,   // `intermediate_size` is the mixer's width
  kLoopedMiddle,       // the middle layers run several times, each with a cache of its own
  kHalvedWindow,       // the window is half of `local_attention`
  kWindowSize,         // the window is `window_size`
  kListedHeads,        // `num_kv_heads` has an entry for each layer
  kEncoder,            // causal only with `is_decoder`
  kUnsupported,
};

// What a model_type implies, beyond the keys that its config spells out.
struct Family {
  // With spaces between them, as in `ignored`. Empty for a family that is not known.
  absl::string_view model_types{};
  // For Section::AddDefaults. A default that the reader does not understand refuses the family.
  absl::string_view defaults{};
  LayerRule rule = LayerRule::kUniform;
  // Letters of LayerType.
  absl::string_view cycle{};
  // The key that sets the cycle's length.
  absl::string_view period_key{};
  Recurrence recurrence = Recurrence::kByKeys;
  Quirk quirk = Quirk::kNone;
  // Keys that its cache does not depend on.
  absl::string_view ignored{};

  bool known() const { return !model_types.empty(); }
};

Family FindFamily(absl::string_view model_type);

// The defaults that a text config lacks when transformers has saved only what differs from them.
absl::string_view NestedDefaults(absl::string_view model_type);

}  // namespace kvtier::internal
