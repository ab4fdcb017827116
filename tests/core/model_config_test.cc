#include "kvtier/model_config.h"

#include <gmock/gmock.h>

#include <fstream>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "storage/temp_directory.h"

namespace kvtier::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

// 4 layers, each with 256 bytes a token unless `members` says otherwise. They start on line 2.
std::string FourLayers(const std::string& members) {
  return R"({"num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 64,)"
         "\n" +
         members + "}";
}

// Each group's kind, window, layers and bytes for a token or a state, and then the shared layers.
std::string Summary(const absl::StatusOr<ModelGeometry>& model) {
  if (!model.ok()) return std::string(model.status().message());
  std::vector<std::string> parts;
  for (const LayerGroup& group : model->groups()) {
    const int tokens = group.kind == GroupKind::kRecurrent ? 1 : model->page_size();
    parts.push_back(absl::StrCat(
        GroupKindName(group.kind), group.window > 0 ? absl::StrCat(group.window) : "", " ",
        absl::StrJoin(group.layers, ","), " ", group.geometry.page_bytes() / tokens));
  }
  for (const auto [layer, source] : model->shared_layers()) {
    parts.push_back(absl::StrCat(layer, "<", source));
  }
  return absl::StrJoin(parts, "; ");
}

std::string SummaryOf(const std::string& members, const ModelConfigOptions& options = {}) {
  return Summary(ParseModelConfig(FourLayers(members), options));
}

constexpr char kMambaMembers[] =
    R"("model_type": "nemotron_h", "hybrid_override_pattern": "M*-M", "head_dim": 16,
       "num_key_value_heads": 4, "mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2,
       "ssm_state_size": 16, "time_step_limit": [0.0, Infinity])";

TEST(ModelConfig, LayersOfOneKindAndShapeMakeAGroup) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("sliding_window": 8)", "window8 0,1,2,3 1024"},
      {R"("sliding_window": 8, "max_position_embeddings": 8)", "full 0,1,2,3 1024"},
      {R"("sliding_windows": [8, 0, 32, 8])", "full 1 256; window8 0,3 512; window32 2 256"},
      {R"("model_type": "llama4_text", "attention_chunk_size": 8, "no_rope_layers": [1, 0, 1, 1],
          "head_dim": 4)",
       "full 1 128; chunked8 0,2,3 384"},
      {R"("model_type": "exaone4", "num_key_value_heads": 4, "sliding_window_pattern": "LLG")",
       "full 2 256; window4096 0,1,3 768"},
      {R"("hybrid_layer_pattern": [0, 1, 1, 0], "sliding_window": 8, "swa_head_dim": 8,
          "swa_num_key_value_heads": 1, "swa_v_head_dim": 4)",
       "full 0,3 512; window8 1,2 48"},
      {R"("layer_types": ["attention", "mlp", "moe", "attention", "attention"],
          "num_nextn_predict_layers": 1)",
       "full 0,3 512"},
      {R"("per_layer_config": {"02": {"num_key_value_heads": 1}})", "full 0,1,3 768; full 2 64"},
      {R"("block_configs": [{"attention": {"n_heads_in_group": 4}}, {"attention": {"no_op": true}},
          {"attention": {"replace_with_linear": true}}, {"attention": {"n_heads_in_group": 2}}])",
       "full 0 64; full 3 128"},
      {R"("attn_config": {"kv_n_heads": 2, "clip_qkv": 8})", "full 0,1,2,3 512"},
      {R"("model_type": "mpt", "attn_config": {"alibi": true})", "full 0,1,2,3 1024"},
      {R"("model_type": "dbrx")", "full 0,1,2,3 256"},
      {R"("model_type": "openelm", "num_kv_heads": [1, 1, 2, 2])", "full 0,1 128; full 2,3 256"},
      {R"("model_type": "gpt_neo", "attention_layers": ["global", "local", "global", "local"])",
       "full 0,2 512; window256 1,3 512"},
      {R"("model_type": "bert", "is_decoder": true)", "full 0,1,2,3 1024"},
      {R"("model_type": "novel", "no_repeat_ngram_size": 3, "rope_ratio": 5, "top_k": 50,
          "architectures": ["Novel"], "n_kv_heads": 2, "num_key_value_heads": 2)",
       "full 0,1,2,3 512"},
      {R"("model_type": "llama", "training_run": 7, "cache_implementation": "static")",
       "full 0,1,2,3 1024"},
      {R"("attn_type_list": [1, 1, 1, 1])", "full 0,1,2,3 1024"},
      {R"("model_type": "minimax_m1", "num_key_value_heads": 4, "attn_type_list": [0, 0, 0, 1])",
       absl::StrCat("full 3 256; recurrent 0,1,2 ", 3 * 4 * 16 * 16 * 2)},
      {R"("model_type": "recurrent_gemma", "block_types": ["recurrent", "attention"])",
       absl::StrCat("window2048 1,3 512; recurrent 0,2 ", 2 * 64 * (3 * 2 + 4))},
      {R"("use_cla": true, "cla_share_factor": 2)", "full 0,2 512; 1<0; 3<2"},
      {R"("use_cla": false, "cla_share_factor": 2)", "full 0,1,2,3 1024"},
      {R"("model_type": "gemma2", "head_dim": 16, "num_kv_shared_layers": 2)",
       "full 1 256; window4096 0 256; 2<0; 3<1"},
      {R"("kv_lora_rank": 32, "qk_rope_head_dim": 0)", "full 0,1,2,3 256"},
      {R"("kv_lora_rank": 24, "qk_rope_head_dim": 8, "index_head_dim": 128,
          "index_topk_pattern": "FSSF")",
       absl::StrCat("full 0,1,2,3 ", 4 * 64 + 2 * 132)},
      {R"("model_type": "minimax_m3", "head_dim": 16, "sparse_attention_config":
          {"sparse_index_dim": 8, "sparse_attention_freq": [0, 1, 1, 1]})",
       absl::StrCat("full 0,1,2,3 ", 1024 + 3 * 16)},
  };
  for (const auto& [members, summary] : cases) EXPECT_EQ(SummaryOf(members), summary) << members;
}

TEST(ModelConfig, ATextConfigHasItsFamilysDefaults) {
  EXPECT_EQ(Summary(ParseModelConfig(R"({"model_type": "gemma3", "torch_dtype": "float32",
      "vision_config": {"num_hidden_layers": 27}, "text_config": {"num_hidden_layers": 6}})")),
            "full 5 8192; window4096 0,1,2,3,4 40960");
  EXPECT_THAT(Summary(ParseModelConfig(R"({"text_config": {"model_type": "llama"}})")),
              ::testing::EndsWith(",31 524288"));
  EXPECT_THAT(Summary(ParseModelConfig(R"({"model_type": "llama"})")),
              HasSubstr("num_hidden_layers is missing"));
}

TEST(ModelConfig, RanksDivideHeadsAndStates) {
  const auto with_state = [](int kv, int channels, int state, int state_bytes) {
    return absl::StrCat("full 1 ", kv, "; recurrent 0,3 ",
                        2 * (channels * 3 * 2 + state * 16 * state_bytes));
  };
  EXPECT_EQ(SummaryOf(kMambaMembers), with_state(256, 32 + 64, 32, 4));
  EXPECT_EQ(SummaryOf(kMambaMembers, {.ranks = 2}), with_state(128, 16 + 32, 16, 4));
  EXPECT_EQ(SummaryOf(kMambaMembers, {.ranks = 4}), with_state(64, 8 + 32, 8, 4));
  EXPECT_EQ(
      SummaryOf(kMambaMembers, {.kv_dtype = DType::kFloat8E4M3, .state_dtype = DType::kFloat16}),
      with_state(128, 32 + 64, 32, 2));
  EXPECT_THAT(SummaryOf(kMambaMembers, {.ranks = 8}), HasSubstr("mamba_num_heads"));
  EXPECT_THAT(SummaryOf(kMambaMembers, {.ranks = 0}), HasSubstr("ranks is 0"));
}

TEST(ModelConfig, QuantizationDecidesTheKvDTypeUnlessItIsGiven) {
  const auto with = [](const std::string& members, const ModelConfigOptions& options = {}) {
    return SummaryOf(R"("quantization_config": {)" + members + "}", options);
  };
  const std::string fp8 =
      R"("kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": false})";
  const std::string fp4 = R"("kv_cache_scheme": {"num_bits": 4, "type": "float"})";
  EXPECT_EQ(with(R"("quant_method": "fp8", "kv_cache_scheme": null)"), "full 0,1,2,3 1024");
  EXPECT_EQ(with(fp8), "full 0,1,2,3 512");
  EXPECT_EQ(with(fp8, {.kv_dtype = DType::kBFloat16}), "full 0,1,2,3 1024");
  EXPECT_THAT(with(fp4), HasSubstr("kv_cache_scheme asks"));
  EXPECT_EQ(with(fp4, {.kv_dtype = DType::kFloat32}), "full 0,1,2,3 2048");
  EXPECT_THAT(with(R"("kv_bits": 2)"), HasSubstr("kv_bits"));
  EXPECT_THAT(with(R"("export": {"kv_cache_group": ["*k_proj"]})"), HasSubstr("kv_cache_group"));
  EXPECT_EQ(with(R"("export": {"kv_cache_group": []})"), "full 0,1,2,3 1024");
  for (const char* other :
       {R"("quantization": {"kv_bits": 4})", R"("cache_implementation": "quantized")"}) {
    EXPECT_THAT(SummaryOf(other), HasSubstr("give the KV dtype"));
    EXPECT_EQ(SummaryOf(other, {.kv_dtype = DType::kFloat8E4M3}), "full 0,1,2,3 512");
  }

  const TempDirectory folder;
  std::ofstream(folder / "config.json") << FourLayers(R"("dtype": "bfloat16")");
  std::ofstream(folder / "hf_quant_config.json")
      << R"({"quantization": {"kv_cache_quant_algo": "FP8"}})";
  EXPECT_EQ(Summary(ReadModelConfig(folder / "")), "full 0,1,2,3 512");
}

TEST(ModelConfig, WhatIsNotUnderstoodIsRefusedByName) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("model_type": "llama", "kv_compression_ratio": 4)", "kv_compression_ratio"},
      {R"("model_type": "llama", "total_ut_steps": 4)", "total_ut_steps"},
      {R"("model_type": "llama", "mamba_d_state": 16)", "mamba_d_state"},
      {R"("model_type": "novel", "attention_every": 2)", "attention_every"},
      {R"("model_type": "novel", "sliding_window": 8)", "sliding_window"},
      {R"("model_type": "novel", "swa_head_dim": 8)", "swa_head_dim"},
      {R"("model_type": "novel", "lookback": 8)", "lookback"},
      {R"("model_type": "novel", "mask_token_id": 8)", "mask_token_id"},
      {R"("model_type": "llama", "kv_downsample_scale": 4)", "kv_downsample_scale"},
      {R"("model_type": "llama", "skip_attention": [1])", "skip_attention"},
      {R"("model_type": "llama", "num_shared_layers": 2)", "num_shared_layers"},
      {R"("model_type": "xlnet")", "model_type is xlnet"},
      {R"("model_type": "bert")", "without is_decoder"},
      {R"("model_type": "dory", "n_input_layers": 1, "n_output_layers": 1, "recurrent_kv_cache_mode": "last_loop")",
       "recurrent_kv_cache_mode"},
      {R"("num_key_value_heads": 4, "num_kv_heads": 2)", "num_kv_heads differs"},
      {R"("head_dim": 4, "kv_channels": 2)", "kv_channels differs"},
      {R"("model_type": "deepseek_v32", "sliding_window": 8)", "sliding_window is set"},
      {R"("causal": false)", "causal lets"},
      {R"("attn_config": {"prefix_lm": true})", "prefix_lm"},
      {R"("sliding_window": 8, "sliding_window_pattern": 2)", "sliding_window_pattern"},
      {R"("compress_ratios": [0, 4, 128, 4])", "compress_ratios"},
      {R"("use_bidirectional_attention": true)", "use_bidirectional_attention"},
      {R"("is_encoder_decoder": true)", "is_encoder_decoder"},
      {R"("layer_types": ["attention", "attention"])", "layer_types has 2 entries"},
      {R"("layer_types": ["attention", "ring", "mlp", "mlp"])", R"(layer_types has "ring")"},
      {R"("attn_type_list": [1, 0, 1, 1])", "attn_type_list has recurrent"},
      {R"("per_layer_config": {"1": {"kv_stride": 2}})", "kv_stride"},
      {R"("per_layer_config": {"4": {"head_dim": 2}})", "4 in per_layer_config"},
      {R"("kv_source_layers": [0, 2, 2, 3])", "kv_source_layers"},
      {R"("block_configs": [{}])", "block_configs"},
  };
  for (const auto& [members, cause] : cases) {
    EXPECT_THAT(SummaryOf(members), AllOf(HasSubstr("config:2: "), HasSubstr(cause))) << members;
  }
  EXPECT_THAT(SummaryOf(R"("model_type": "deepseek_v4")"), HasSubstr("compress_ratios"));
  EXPECT_EQ(SummaryOf(R"("kv_compression_ratio": null, "attention_bias": true, "use_cache": true)"),
            "full 0,1,2,3 1024");
}

}  // namespace
}  // namespace kvtier::test
