// Facts of transformers 5.27, and of vLLM 0.36 for the families that bring their own code.
// tests/python/test_model_config.py compares them with the caches that transformers makes.

#include "model_config/families.h"

#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace kvtier::internal {
namespace {

using enum LayerRule;
using enum Quirk;
using enum Recurrence;

#define KV "num_key_value_heads="
#define MLA "kv_lora_rank=512 qk_rope_head_dim=64"
#define DELTA                                                       \
  " head_dim=256 linear_conv_kernel_dim=4 linear_key_head_dim=128 " \
  "linear_value_head_dim=128 linear_num_key_heads=16 linear_num_value_heads=32"
#define MAMBA " mamba_d_conv=4 mamba_expand=2 mamba_n_groups=1 mamba_d_state="
#define INKLING KV "8 head_dim=128 conv_kernel_size=4 swa_head_dim=128 swa_num_key_value_heads="
#define QWEN " use_sliding_window=false sliding_window=4096 max_window_layers="

constexpr Family kFamilies[] = {
    // Full attention, or one window for all layers.
    {"apertus apertus1p5_text arcee aria_text biogpt bloom chameleon codegen cohere ctrl "
     "deepseek_ocr2_text diffllama flex_olmo gpt2 gpt-sw3 gpt_neox gpt_neox_japanese gptj granite "
     "granite4_vision_text granitemoe granitemoeshared hunyuan_v1_dense hunyuan_v1_moe "
     "hunyuan_vl_text hyperclovax jais2 llama llava llava_next mpt nanochat nemotron olmo olmo2 "
     "olmoe openai-gpt opt persimmon phi phi3 phi3_v xglm"},
    {"ernie4_5_moe ernie4_5_vl_moe_text granite_docling_text", KV "4"},
    {"exaone glm4_moe glm4v_moe_text glm_ocr_text mixtral phi4_multimodal phimoe", KV "8"},
    {"glm4v_text starcoder2", KV "2"},
    {"bitnet", KV "5"},
    {"stablelm", KV "32"},
    {"ernie4_5 glm glm4 internlm3 minicpm5_moe paddleocr_vl_text", KV "2 head_dim=128"},
    {"cosmos3_edge_text hy_v3 iquestcoder minimax_m2 ministral3 molmo2_text molmo3_text seed_oss "
     "solar_open",
     KV "8 head_dim=128"},
    {"gemma", KV "16 head_dim=256"},
    {"helium", KV "20 head_dim=128"},
    {"jetmoe", KV "16 kv_channels=128"},
    {"param2moe", KV "8 head_dim=64"},
    {"sarvam_moe", KV "4 head_dim=64"},
    {"qwen3_vl qwen3_vl_text", KV "32 head_dim=128"},
    {"qwen3_vl_moe qwen3_vl_moe_text", KV "16"},
    {"falcon gpt_bigcode", "multi_query=true"},
    {"mistral ministral", KV "8 sliding_window=4096"},
    {"dbrx", "kv_n_heads=1"},
    {.model_types = "openelm",
     .quirk = kListedHeads,
     .ignored = "num_gqa_groups num_query_heads share_input_output_layers"},
    {.model_types = "step3_text",
     .defaults = "num_attention_groups=1 head_dim=256",
     .ignored = "share_q_dim"},
    {.model_types =
         "bert bert-generation camembert data2vec-text electra ernie megatron-bert rembert roberta "
         "roberta-prelayernorm roc_bert roformer xlm-roberta xlm-roberta-xl xmod",
     .quirk = kEncoder},
    {"moshi", "sliding_window=3000"},
    {.model_types = "qwen3_moe", .defaults = KV "4" QWEN "0", .ignored = "max_window_layers"},
    {.model_types = "qwen3_omni_moe_text", .defaults = KV "4", .ignored = "max_window_layers"},
    {.model_types = "doge", .ignored = "keep_window_size"},
    {.model_types = "hrm_text",
     .defaults = "head_dim=128 H_cycles=2 L_cycles=3",
     .quirk = kCycledLayers,
     .ignored = "L_bp_cycles"},

    // Windows or chunks in some layers.
    {"qwen2", KV "32" QWEN "28", kLateWindows},
    {"qwen3", KV "32 head_dim=128" QWEN "28", kLateWindows},
    {"qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text", KV "8" QWEN "80", kLateWindows},
    {"qwen2_5_omni_text", KV "4 use_sliding_window=false sliding_window=32768 max_window_layers=28",
     kLateWindows},
    {"dots1", KV "32 sliding_window=4096 max_window_layers=62", kLateWindows},
    {"qwen2_moe", KV "16" QWEN "28", kEarlyWindows},
    {"smollm3", KV "4 use_sliding_window=false", kWindowsWithoutRope},
    {"llama4 llama4_text", KV "8 head_dim=128 attention_chunk_size=8192", kChunksWithRope},
    {"afmoe", "head_dim=128 sliding_window=1024", kCycle, "SSSF", "global_attn_every_n_layers"},
    {"cohere2", "sliding_window=4096", kCycle, "SSSF", "sliding_window_pattern"},
    {"cohere_compass_text", "sliding_window=4096", kCycle, "F"},
    {"cwm", KV "8 head_dim=128 sliding_window=8192", kCycle, "FSSS"},
    {"ergo", KV "8 sliding_window=512", kCycle, "SSSF", "global_attention_every_n_layers"},
    {"exaone4 exaone_moe", KV "32 sliding_window=4096", kCycle, "SSSF", "sliding_window_pattern"},
    {"gemma2 vaultgemma", KV "4 head_dim=256 sliding_window=4096", kCycle, "SF"},
    {"gemma3 gemma3_text", KV "4 head_dim=256 sliding_window=4096", kCycle, "SSSSSF",
     "sliding_window_pattern"},
    {"gemma3n gemma3n_text", KV "2 head_dim=256 sliding_window=512 num_kv_shared_layers=15", kCycle,
     "SSSSF"},
    {"gemma4 gemma4_text", KV "4 head_dim=256 sliding_window=512", kCycle, "SSSSSF", "", kByKeys,
     kGlobalHeads},
    {"gemma4_unified gemma4_unified_text", KV "4 head_dim=256 sliding_window=1024", kCycle,
     "SSSSSF", "", kByKeys, kGlobalHeads},
    {"beam", KV "8 head_dim=128 sliding_window=512", kCycle, "SSSSSF", "", kByKeys, kLastLayerFull},
    {"gpt_oss", KV "8 head_dim=64 sliding_window=128", kCycle, "SF"},
    {.model_types = "gpt_neo",
     .defaults = "window_size=256",
     .rule = kListed,
     .quirk = kWindowSize,
     .ignored = "attention_types"},
    {"modernbert-decoder", "local_attention=128 sliding_window=64", kCycle, "FSS",
     "global_attn_every_n_layers", kByKeys, kHalvedWindow},
    {"dory",
     KV "4 head_dim=256 sliding_window=1024 n_input_layers=8 n_output_layers=8 n_recurrent_loops=2",
     kCycle, "SSSF", "", kByKeys, kLoopedMiddle},
    {"granite_swa", KV "4 sliding_window=128", kCycle, "FSSS"},
    {"granitemoe_swa", "sliding_window=128", kCycle, "FSSS"},
    {"kolibri1", KV "4 head_dim=128 sliding_window=513", kCycle, "SSSSF"},
    {"laguna", KV "8 head_dim=128 sliding_window=512", kCycle, "F"},
    {"mellum", KV "4 head_dim=128 sliding_window=1024", kCycle, "F"},
    {"olmo3", "sliding_window=4096", kCycle, "SSSF"},
    {"step3p5 step3p7", KV "8 head_dim=128", kCycle, "F"},
    {"cohere2_moe", "head_dim=128 sliding_window=4096", kListed},
    {"flint", KV "4 head_dim=128 sliding_window=513", kListed},
    {"muse_glimmer_text", KV "2 head_dim=128 sliding_window=2048", kListed},
    {"muse_spark_text", KV "16 head_dim=64 sliding_window=2048", kListed},
    {"mimo_v2_flash", KV "4 head_dim=192 v_head_dim=128 sliding_window=129", kListed, "", "",
     kByKeys, kDoubleWindowHeads},

    // Latents and sparse indices.
    {"axk1 deepseek_v2 deepseek_v3 glm4_moe_lite kimi_k2 sarvam_mla youtu", MLA},
    {"minicpm3", "kv_lora_rank=256 qk_rope_head_dim=32"},
    {"mistral4", "kv_lora_rank=256 qk_rope_head_dim=64"},
    {.model_types = "longcat_flash longcat_flash_ngram",
     .defaults = MLA,
     .quirk = kDoubleLayers,
     .ignored = "attention_method"},
    {"deepseek_v32 glm_moe_dsa", MLA " index_head_dim=128"},
    {"axk2", "kv_lora_rank=128 qk_rope_head_dim=32 index_head_dim=128"},
    {"hy_v4 hy_v4_vl_text", MLA " index_head_dim=128 index_topk_freq=4"},
    {.model_types = "mistral_large4_text",
     .defaults = MLA " index_head_dim=128",
     .quirk = kNoRopeLayers},
    {"dots3_note_text", MLA " index_head_dim=128 swa_kv_lora_rank=1024 sliding_window=512",
     kListed},
    {.model_types = "minimax_m3 minimax_m3_vl minimax_m3_vl_text",
     .defaults = KV "4 head_dim=128 index_head_dim=128",
     .quirk = kPlainIndex},

    // Recurrent state.
    {"mamba falcon_mamba", "state_size=16 expand=2 conv_kernel=4", kCycle, "R", "", kMamba,
     kStatedInnerWidth},
    {"jamba", KV "8 attn_layer_period=8 attn_layer_offset=4" MAMBA "16", kAttentionPeriodic, "", "",
     kMamba},
    {"zamba", KV "16 attn_layer_period=6 attn_layer_offset=4" MAMBA "16", kHybridPeriodic, "", "",
     kMamba, kDoubleWidth, "attention_hidden_size"},
    {"mamba2", "state_size=128 expand=2 conv_kernel=4 n_groups=8", kCycle, "R", "", kMamba2},
    {"bamba", KV "8" MAMBA "256", kAttentionListed, "R", "", kMamba2},
    {"falcon_h1", KV "8 mamba_d_ssm=1024" MAMBA "256", kCycle, "H", "", kMamba2},
    {"granitemoehybrid", "mamba_d_head=auto" MAMBA "256", kCycle, "R", "", kMamba2},
    {"zamba2", "mamba_d_head=auto" MAMBA "64", kListed, "", "", kMamba2, kDoubleWidth,
     "attention_hidden_size hybrid_layer_ids num_query_groups num_mem_blocks use_mem_rope "
     "use_mem_eff_path use_shared_attention_adapter"},
    {"nemotron_h",
     KV "8 head_dim=128 ssm_state_size=128 mamba_num_heads=128 mamba_head_dim=64 n_groups=8 "
        "conv_kernel=4 mamba_ssm_cache_dtype=float32",
     kListed, "", "", kMamba2, kNone, "mamba_num_groups mamba_state_dim num_query_groups"},
    {"qwen3_next qwen3_5_moe qwen3_5_moe_text", KV "2" DELTA, kCycle, "RRRF",
     "full_attention_interval"},
    {"qwen3_5 qwen3_5_text", KV "4" DELTA, kCycle, "RRRF", "full_attention_interval"},
    {"olmo_hybrid", "linear_conv_kernel_dim=4", kListed, "", "", kGatedDelta},
    {"lara_mini", KV "4 head_dim=128 sliding_window=512", kCycle, "RSRFS", "", kGatedDelta},
    {"kimi_linear", MLA, kListed, "", "", kKimiDelta},
    {"bailing_hybrid", MLA, kCycle, "RRRRRF", "layer_group_size", kKimiDelta},
    {"minimax minimax_m1 minimax_text_01", KV "8", kCycle, "FR", "", kLightning},
    {"lfm2", KV "8 conv_L_cache=3", kAttentionListed, "F", "", kShortConvolution},
    {"lfm2_moe", KV "8 conv_L_cache=3", kListed, "", "", kShortConvolution},
    {"lfm3", KV "4 head_dim=128 sliding_window=256 conv_L_cache=7", kListed, "", "",
     kShortConvolution},
    {"recurrent_gemma", "attention_window_size=2048 conv1d_width=4", kCycle, "RRS", "",
     kGatedLinearUnit},
    {"rwkv", "", kCycle, "R", "", kRwkv},
    {"xlstm", "num_heads=8 qk_dim_factor=0.5 v_dim_factor=1 inference_state_dtype=float32", kCycle,
     "R", "", kMatrixLstm, kNone,
     "num_blocks return_last_states max_inference_chunksize chunkwise_kernel"},
    {"zaya", KV "2 head_dim=128 cca_time0=2 cca_time1=2", kCycle, "H", "", kConvolvedQueries},
    {"inkling_text", INKLING "16 sliding_window=512", kCycle, "WWWWWH", "", kConvolvedKv},
    {"inkling2_text", INKLING "8 sliding_window=1024", kCycle, "WWWWWH", "", kConvolvedKv},
    {"inkling2_loop_text",
     INKLING
     "8 sliding_window=1024 loop_layer_index_start=6 loop_layer_index_end=18 loop_num_passes=3",
     kCycle, "WWWWWH", "", kConvolvedKv, kLoopedMiddle, "loop_gate_rank"},

    // Caches that layer groups do not describe, or whose parts are not known here.
    {"deepseek_v4", "compress_ratios=4"},
    {"glm5_next glm5_next_text", "index_kpool=16"},
    {"qwen4_text qwen4_exp_text qwen4_moe_text", "indexer_compress_ratio=4"},
    {"kolibri1_1", "index_compression=16"},
    {"mllama mllama_text_model", "cross_attention_layers=true"},
    {.model_types = "blt cpmant diffusion_gemma_text gemma4_assistant gemma4_unified_assistant "
                    "idefics paligemma reformer t5gemma2_text unlimited_ocr_text xlnet",
     .quirk = kUnsupported},
};

#undef KV
#undef MLA
#undef DELTA
#undef MAMBA
#undef INKLING
#undef QWEN

constexpr std::pair<absl::string_view, absl::string_view> kNestedDefaults[] = {
    {"llama llava llava_next mistral mixtral qwen2 qwen3 granite",
     "num_hidden_layers=32 hidden_size=4096 num_attention_heads=32"},
    {"cohere cohere2", "num_hidden_layers=40 hidden_size=8192 num_attention_heads=64"},
    {"gemma", "num_hidden_layers=28"},
    {"gemma2 gemma3 gemma3_text", "num_hidden_layers=26"},
    {"llama4 llama4_text", "num_hidden_layers=48"},
};

bool Lists(absl::string_view names, absl::string_view name) {
  return absl::StrContains(absl::StrCat(" ", names, " "), absl::StrCat(" ", name, " "));
}

}  // namespace

Family FindFamily(absl::string_view model_type) {
  for (const Family& family : kFamilies) {
    if (Lists(family.model_types, model_type)) return family;
  }
  return {};
}

absl::string_view NestedDefaults(absl::string_view model_type) {
  for (const auto& [model_types, defaults] : kNestedDefaults) {
    if (Lists(model_types, model_type)) return defaults;
  }
  return {};
}

}  // namespace kvtier::internal
