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

// Parts of names. An underscore also matches a name's start or end. The first list that has a part
// of a key's name decides.

// Other models, and values that no shape depends on.
constexpr absl::string_view kNeverTheCache =
    "_vision_ _visual_ _vit_ _image_ _img_ _video_ _audio_ _mm_ _projector_ _mtp_ _nextn_ "
    "_norm_ _normalization_ layernorm rmsnorm _eps_ _epsilon_ _bias_ _dropout_ _pdrop_ _theta_ "
    "_base_freq_ "
    "_rope_scaling_ _rope_parameters_";

constexpr absl::string_view kTheCache = "_kv _cache";

constexpr absl::string_view kItsShape = "key_value _window sliding _k_bits_ _v_bits_";

// Other parts of a layer, and values.
constexpr absl::string_view kSeldomTheCache =
    "_moe_ _expert _router_ _mlp_ _ffn_ _ff_ _feed_forward_ _intermediate_ _lm_head_ "
    "_dense_layers_ _dense_blocks_ _vocab_ _token_id _token_index_ layerdrop _rope_interleave_ "
    "_rope_layer _nope_layer _rotary_ _scale_ _scaling_ _scalar_ _rescale_ _multiplier _softcap "
    "_softmax_ _temperature_ _gate_ _gating_ _act_ _activation_ _init_ _loss_ _lower_bound_ "
    "_alpha_ _beta_ _dt_ _a_log_ _kernels_ _implementation_ _impl_ _flash_ _clip_ _swiglu_ "
    "_ngram_ _embedding_sharing_ _attn_res_";

// Ways to keep or share a cache, and the structure that it follows.
constexpr absl::string_view kStructure =
    "_swa_ _chunk mamba _ssm_ _conv_ _conv1d _sconv_ recurren _linear_ lightning _delta_ _gdn_ "
    "_kda_ _lru_ rwkv _state_ hybrid _loop _cycles _ut_steps _cla_ yoco _index spars _nsa_ _dsa_ "
    "compress _cross_ _mla_ latent _sink_ _meta_tokens attention _attn _layer _head _blocks_ "
    "_block_config _block_type "
    "_pattern _shar _local_ _global_ _memory _mem_ _query_ _repeat _mixer _gqa_ _mqa_";

// Positions, embeddings, routing, training, sampling and the file's origin.
constexpr absl::string_view kEveryday =
    "_rope_ _mrope_ _alibi_ _ntk_ _position _pos_ _max_seq_ _max_sequence_ _max_context_ "
    "_seq_length_ _seqlen_ "
    "_max_length_ _emb_ _embed _tokenizer_ _topk_ _top_k_ _aux_ _routed_ _scor _first_k_dense_ "
    "_logit _mup_ _residual_ "
    "_initializer_ _checkpointing_ _pretraining_ _beam _penalty_ _suppress_ _summary_ _fusion_ "
    "_fused_ "
    "_fp16_ _bf16_ _fp32_ _bfloat16_ _version_ _name_ _unsloth_";

constexpr char kHarmlessKeys[] =
    // Written by transformers.
    "architectures auto_map _from_model_config id2label label2id is_decoder return_dict "
    "task_specific_params torchscript use_cache output_attentions output_hidden_states "
    "output_scores pruned_heads do_sample top_p typical_p min_length max_new_tokens "
    "num_return_sequences early_stopping ignore_index transformers.js_config "
    // The model's size, where its heads say all.
    "hidden_size n_embd n_embed d_model n_ctx n_inner n_group ep_size dim_model_base "
    "capacity_factor "
    // Attention that reads the cache in its own way.
    "parallel_attn num_ln_in_parallel_attn reorder_and_upcast_attn attention_k_eq_v "
    "hidden_size_per_layer_input layer_switch order_of_interleaved_layers "
    "num_attention_heads_per_layer num_sliding_attention_heads swa_num_attention_heads q_head_dim "
    "qk_head_dim qk_nope_head_dim q_lora_rank swa_qk_nope_head_dim swa_q_lora_rank mla_use_nope "
    "use_mla "
    "mla_scale_kv_lora index_n_heads index_topk index_topk_blocks index_block_size "
    "index_local_blocks chunk_size mamba_chunk_size use_mambapy linear_allow_neg_eigval "
    "decoder_sparse_step gated_mla attention_projection_layout use_logn_attn use_gated_attention "
    "dual_chunk_attention_config full_attn_mod embd_layer";

bool HasPart(const std::string& name, absl::string_view parts) {
  return std::ranges::any_of(std::vector<absl::string_view>(absl::StrSplit(parts, ' ')),
                             [&](absl::string_view part) { return absl::StrContains(name, part); });
}

bool RaisesDoubt(const std::string& key, Doubt doubt) {
  const std::string name = absl::StrCat("_", absl::AsciiStrToLower(key), "_");
  // Encoders and diffusion models have these.
  if (doubt == Doubt::kAll && HasPart(name, "_mask_token_ _type_vocab_")) return true;
  if (HasPart(name, kNeverTheCache)) return false;
  if (HasPart(name, kTheCache)) return true;
  if (doubt == Doubt::kCache) return false;
  if (HasPart(name, kItsShape)) return true;
  if (HasPart(name, kSeldomTheCache)) return false;
  return HasPart(name, kStructure) || (doubt == Doubt::kAll && !HasPart(name, kEveryday));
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
  }
  const std::string both_ways = config.Word({"use_bidirectional_attention"});
  if (both_ways == "true" || both_ways == "all") {
    config.Fail("use_bidirectional_attention", kNotCausal);
  }
  for (const char* key : {"is_causal", "causal"}) {
    if (config.Flag({key}) == false) config.Fail(key, kNotCausal);
  }
  const std::string type = config.Word({"model_type"});
  const Quirk quirk = FindFamily(type).quirk;
  if (quirk == Quirk::kEncoder && config.Flag({"is_decoder"}) != true) {
    config.Fail("model_type", absl::StrCat("is ", type, ", which without is_decoder ", kNotCausal));
  }
  if (quirk == Quirk::kUnsupported) {
    config.Fail("model_type", absl::StrCat("is ", type, ", whose cache is not supported"));
  }
}

void RefuseUnknownKeys(const Section& config, Doubt doubt) {
  config.Ignore(kHarmlessKeys);
  for (const std::string& key : config.Unread()) {
    if (!RaisesDoubt(key, doubt)) continue;
    config.Fail(
        key, "may change the cache, and is not understood; if it does not, remove it from a copy");
    return;
  }
}

}  // namespace kvtier::internal
