#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "kvtier/geometry.h"
#include "kvtier/model_geometry.h"

// From a Hugging Face config.json to layer groups. docs/models.md lists the families.
//
// The text model may be at the top, or under text_config, llm_config, language_config or
// thinker_config. A missing key has the default of its model_type, as in transformers 5.27. An
// unknown model_type has a KV head for each query head, and heads that divide hidden_size. The
// further passes of looped layers are numbered after the last layer.
//
// Where engines differ, the sizes are vLLM's:
// - A recurrent layer has up to two planes: its convolution's inputs, for one step fewer than the
//   kernel, and its state. Inkling's convolutions work in fp32, so their inputs count as state.
// - An index key is a side plane of fp8, with an fp32 scale for each 128 elements. MiniMax M3's has
//   the model's dtype.
// - An fp8 latent is one byte an element. A kernel that keeps scales inside the row needs a
//   geometry of its own.
// - A window is sliding_window, and counts the token itself; transformers gives MiMo-V2 one more.
//   One window for all layers is full attention if it covers max_position_embeddings.
//
// An unknown key passes if it is null, false, 0 or empty. Otherwise its name decides. In a known
// model_type it is refused if it is named for KV, windows, state, attention, heads, layers, loops
// or sharing, and around a text_config if it is named for KV or caches. In an unknown model_type,
// or one layer's own settings, it is refused unless it is named for something else, such as norms.
namespace kvtier {

struct ModelConfigOptions {
  int page_size = 16;
  // The result is what one of this many tensor-parallel ranks holds. Ranks divide the KV heads,
  // down to one each, and the states. Each holds a whole MLA latent and index.
  int ranks = 1;
  // By default fp8 if kv_cache_scheme or kv_cache_quant_algo asks for it, or else the model's
  // dtype, or else bf16.
  std::optional<DType> kv_dtype{};
  // Of recurrent state. A convolution's inputs always have the model's dtype. By default
  // mamba_ssm_cache_dtype or mamba_ssm_dtype; or else fp32 for Nemotron-H, Kimi's delta attention,
  // RecurrentGemma, RWKV, xLSTM and Inkling; or else the model's.
  std::optional<DType> state_dtype{};
};

// Layers of one kind and shape make a group: full groups first, and recurrent ones last. A key that
// may change the cache and is not understood is InvalidArgument, with its name and line.
absl::StatusOr<ModelGeometry> ParseModelConfig(std::string_view json,
                                               const ModelConfigOptions& options = {});

// `path` is a config.json, its folder, or "-" for standard input. An hf_quant_config.json beside a
// config.json is read too.
absl::StatusOr<ModelGeometry> ReadModelConfig(const std::string& path,
                                              const ModelConfigOptions& options = {});

}  // namespace kvtier
