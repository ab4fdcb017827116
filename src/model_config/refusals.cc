#include "model_config/refusals.h"

#include <algorithm>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "model_config/families.h"

namespace kvtier::internal {
namespace {

// Parts of names, for each Doubt. An underscore also matches a name's start or end.
constexpr absl::string_view kDoubtful[] = {
    "_kv _cache",
    "key_value head_dim head_size _window sliding _swa_ _local_att _global_att _chunk mamba _ssm_ "
    "_conv_ _conv1d _sconv_ recurren _linear_ lightning _delta_ _gdn_ _kda_ _lru_ rwkv _state_ "
    "hybrid _loop _cycles _ut_steps _cla_ yoco _index _sparse_att _sparse_config sparsify _nsa_ "
    "_dsa_ compress _cross_ _mla_ latent _sink_ _meta_tokens _memory_tokens per_layer _layer_type "
    "attention_type attn_type attention_layer attn_layer _query_group attention_pattern "
    "layer_pattern layer_shar block_config attn_config attention_config",
    "attention _attn _layer _head _block _pattern _shar _sparse _local_ _global_ _memory _mem_ "
    "_query_ _repeat _depth _mixer",
};

// Parts of names that speak of another part of the model, or of values and not of shapes.
constexpr absl::string_view kBesideTheCache =
    "_vision_ _visual_ _vit_ _image_ _img_ _video_ _audio_ _mm_ _projector_ _mtp_ _nextn_ "
    "_moe_ _expert _router_ _mlp_ _ffn_ _ff_ _feed_forward_ _intermediate_ _lm_head_ "
    "_dense_layers_ _dense_blocks_ "
    "_vocab_ _token_id _token_index_ _norm_ layernorm rmsnorm _eps_ _epsilon_ _bias_ _dropout_ "
    "_pdrop_ layerdrop _theta_ _rope_scaling_ _rope_parameters_ _rope_interleave_ _base_freq_ "
    "_rope_layer _nope_layer _rotary_ _scale_ _scaling_ _scalar_ _rescale_ _multiplier _softcap "
    "_softmax_ _temperature_ _gate_ _gating_ _act_ _activation_ _init_ _loss_ _lower_bound_ "
    "_alpha_ _beta_ _dt_ _a_log_ _kernels_ _implementation_ _impl_ _flash_ _clip_ _swiglu_";

constexpr char kHarmlessKeys[] =
    "use_cache ignore_index output_attentions pruned_heads parallel_attn num_ln_in_parallel_attn "
    "reorder_and_upcast_attn attention_k_eq_v hidden_size_per_layer_input layer_switch "
    "order_of_interleaved_layers num_attention_heads_per_layer num_sliding_attention_heads "
    "swa_num_attention_heads q_head_dim qk_head_dim qk_nope_head_dim swa_qk_nope_head_dim "
    "swa_q_lora_rank mla_use_nope use_mla index_n_heads index_topk index_topk_blocks "
    "index_block_size index_local_blocks chunk_size mamba_chunk_size use_mambapy "
    "linear_allow_neg_eigval attn_res_block_size decoder_sparse_step gated_mla "
    "attention_projection_layout use_logn_attn use_gated_attention";

bool HasPart(const std::string& name, absl::string_view parts) {
  return std::ranges::any_of(std::vector<absl::string_view>(absl::StrSplit(parts, ' ')),
                             [&](absl::string_view part) { return absl::StrContains(name, part); });
}

}  // namespace

void RefuseOtherModels(const Section& config) {
  constexpr char kCrossAttention[] =
      "shows cross-attention layers, whose KV is not of the sequence's own tokens";
  for (const char* key : {"is_encoder_decoder", "add_cross_attention"}) {
    if (config.Flag({key}) == true) config.Fail(key, kCrossAttention);
  }
  for (const std::string& key : config.Unread()) {
    if (key == "cross_attention_layers") config.Fail(key, kCrossAttention);
    if (key == "compress_ratios" || key == "index_kpool" || key == "indexer_compress_ratio" ||
        key == "index_compression") {
      config.Fail(key, "shows keys pooled over several tokens, which are not supported");
    }
    if (key == "n_recurrent_loops")
      config.Fail(key, "shows looped layers, which are not supported");
  }
  constexpr char kNotCausal[] = "lets a token attend to later ones, so no prefix can be cached";
  const std::string both_ways = config.Word({"use_bidirectional_attention"});
  if (both_ways == "true" || both_ways == "all") {
    config.Fail("use_bidirectional_attention", kNotCausal);
  }
  if (config.Flag({"is_causal"}) == false) config.Fail("is_causal", kNotCausal);
  if (const std::string type = config.Word({"model_type"});
      FindFamily(type).quirk == Quirk::kUnsupported) {
    config.Fail("model_type", absl::StrCat("is ", type, ", whose cache is not supported"));
  }
}

void RefuseUnknownKeys(const Section& config, Doubt doubt) {
  config.Ignore(kHarmlessKeys);
  for (const std::string& key : config.Unread()) {
    const std::string name = absl::StrCat("_", absl::AsciiStrToLower(key), "_");
    for (int level = 0; level <= static_cast<int>(doubt); ++level) {
      if (HasPart(name, kDoubtful[level]) && !HasPart(name, kBesideTheCache)) {
        config.Fail(key, "may change the cache, and is not understood");
        return;
      }
    }
  }
}

}  // namespace kvtier::internal
