#include "model_config/recurrent_state.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "model_config/dtypes.h"
#include "model_config/refusals.h"

namespace kvtier::internal {
namespace {

constexpr int kMaxKernel = 1024;

class StateReader {
 public:
  StateReader(Section config, const Family& family, int ranks)
      : config_(std::move(config)), family_(family), ranks_(ranks) {}

  RecurrentState Read(const std::optional<Attention>& attention) const {
    switch (Kind()) {
      case Recurrence::kMamba:
        return Mamba(/*convolves_groups=*/false);
      case Recurrence::kMamba2:
        return Mamba(/*convolves_groups=*/true);
      case Recurrence::kGatedDelta:
        return GatedDelta();
      case Recurrence::kKimiDelta:
        return KimiDelta();
      case Recurrence::kLightning: {
        const int64_t width = ReadHeadDim(config_, family_);
        return {.state = Share("num_attention_heads", ReadQueryHeads(config_)) * width * width};
      }
      case Recurrence::kShortConvolution:
        return {.convolution =
                    Share("hidden_size", ReadHiddenSize(config_)) * Steps({"conv_L_cache"})};
      case Recurrence::kGatedLinearUnit: {
        const std::optional<int> stated = config_.Whole({"lru_width"});
        const int64_t width = Share("lru_width", stated ? *stated : ReadHiddenSize(config_));
        return {width * Steps({"conv1d_width"}), width, DType::kFloat32};
      }
      case Recurrence::kRwkv: {
        // The last input of each of its two mixers; a numerator, a denominator and their exponent.
        const int width = ReadHiddenSize(config_);
        config_.Whole({"attention_hidden_size"}, width, width);
        return {2 * Share("hidden_size", width), 3 * Share("hidden_size", width), DType::kFloat32};
      }
      case Recurrence::kMatrixLstm:
        return MatrixLstm();
      case Recurrence::kConvolvedQueries:
      case Recurrence::kConvolvedKv:
        return OfAttention(attention);
      case Recurrence::kByKeys:
        config_.Fail(config_
                         .Find({"layer_types", "layers_block_type", "hybrid_override_pattern",
                                "attn_type_list"})
                         .value_or("model_type"),
                     "has recurrent layers (linear_attention or Mamba), whose state is not known "
                     "for this model_type");
    }
    return {};
  }

 private:
  Recurrence Kind() const {
    if (family_.recurrence != Recurrence::kByKeys) return family_.recurrence;
    if (config_.Find({"linear_num_value_heads"})) return Recurrence::kGatedDelta;
    if (config_.Find({"linear_attn_config"})) return Recurrence::kKimiDelta;
    if (config_.Find({"mamba_num_heads", "mamba_n_heads"})) return Recurrence::kMamba2;
    return Recurrence::kByKeys;
  }

  // One rank's part of `count`, which `key` decides.
  int64_t Share(absl::string_view key, int64_t count) const {
    if (count % ranks_ != 0) {
      config_.Fail(key, absl::StrCat("makes a state of ", count, " heads or channels, which ",
                                     ranks_, " ranks cannot divide"));
    }
    return count / ranks_;
  }

  int64_t Steps(Section::Keys kernel) const { return config_.Required(kernel, 1, kMaxKernel) - 1; }

  int64_t MambaWidth() const {
    if (const std::optional<int> heads = config_.Whole({"mamba_num_heads"})) {
      return Share("mamba_num_heads", *heads) * config_.Required({"mamba_head_dim"});
    }
    const bool stated = family_.quirk == Quirk::kStatedInnerWidth;
    const absl::string_view key = stated ? "intermediate_size" : "mamba_d_ssm";
    if (const std::optional<int> width = config_.Whole({key})) return Share(key, *width);
    const int64_t expand = config_.Required({"mamba_expand", "expand"});
    return Share("hidden_size", expand * ReadHiddenSize(config_));
  }

  RecurrentState Mamba(bool convolves_groups) const {
    const int64_t width = MambaWidth();
    const int64_t size = config_.Required({"mamba_d_state", "ssm_state_size", "state_size"});
    int64_t channels = width;
    if (convolves_groups) {
      const int groups = config_.Required({"mamba_n_groups", "mamba_ngroups", "n_groups"});
      // With fewer groups than ranks, each rank has a copy of one.
      channels += 2 * size * (ranks_ % groups == 0 ? 1 : Share("n_groups", groups));
    }
    return {channels * Steps({"mamba_d_conv", "conv_kernel"}), width * size};
  }

  RecurrentState GatedDelta() const {
    const auto width_of = [&](absl::string_view heads, absl::string_view head_dim) {
      return Share(heads, config_.Required({heads})) * config_.Required({head_dim});
    };
    const int64_t keys = width_of("linear_num_key_heads", "linear_key_head_dim");
    const int64_t values = width_of("linear_num_value_heads", "linear_value_head_dim");
    return {(2 * keys + values) * Steps({"linear_conv_kernel_dim"}),
            values * config_.Required({"linear_key_head_dim"})};
  }

  RecurrentState KimiDelta() const {
    const std::optional<Section> nested = config_.Enter({"linear_attn_config"});
    const Section source = nested.value_or(config_);
    const int64_t steps =
        source.Required({"linear_conv_kernel_dim", "short_conv_kernel_size"}, 1, kMaxKernel) - 1;
    const int64_t heads = Share(
        "num_heads", source.Required({"linear_num_heads", "num_heads", "num_attention_heads"}));
    const int64_t width = source.Required({"linear_head_dim", "head_dim"});
    if (nested) {
      nested->Ignore("kda_layers full_attn_layers");
      RefuseUnknownKeys(*nested, Doubt::kAll);
    }
    return {3 * heads * width * steps, heads * width * width, DType::kFloat32};
  }

  // For each head a matrix, a normaliser and a stabiliser.
  RecurrentState MatrixLstm() const {
    const int heads = config_.Required({"num_heads"});
    const auto head_dim = [&](absl::string_view key) {
      const double width =
          std::floor((ReadHiddenSize(config_) * config_.Factor(key) + 63) / 64) * 64;
      if (width > Section::kMaxDimension) config_.Fail(key, "makes too wide a state");
      return static_cast<int64_t>(std::min<double>(width, Section::kMaxDimension)) / heads;
    };
    const int64_t keys = head_dim("qk_dim_factor");
    return {.state = Share("num_heads", heads) * (keys * head_dim("v_dim_factor") + keys + 1),
            .dtype = ReadDType(config_, {"inference_state_dtype"})};
  }

  // The state of convolutions inside and around attention.
  RecurrentState OfAttention(const std::optional<Attention>& attention) const {
    const MhaShape* shape = attention ? std::get_if<MhaShape>(&attention->shape) : nullptr;
    if (shape == nullptr) {
      config_.Fail("layer_types", "has a kind of layer that this model_type does not");
      return {};
    }
    const int64_t keys = Share("num_key_value_heads", shape->kv_heads) * shape->head_dim;
    if (Kind() == Recurrence::kConvolvedKv) {
      config_.Whole({"number_of_conv_states"}, 4, 4);
      const int64_t channels = 2 * keys + 2 * Share("hidden_size", ReadHiddenSize(config_));
      return {.state = channels * Steps({"conv_kernel_size", "sconv_kernel_size"}),
              .dtype = DType::kFloat32};
    }
    const int64_t queries = Share("num_attention_heads", ReadQueryHeads(config_)) * shape->head_dim;
    return {(queries + keys) * (Steps({"cca_time0"}) + Steps({"cca_time1"})), keys / 2};
  }

  Section config_;
  Family family_;
  int ranks_;
};

}  // namespace

RecurrentState ReadRecurrentState(const Section& config, const Family& family,
                                  const std::optional<Attention>& attention, int ranks) {
  RecurrentState state = StateReader(config, family, ranks).Read(attention);
  if (const auto stated = ReadDType(config, {"mamba_ssm_cache_dtype", "mamba_ssm_dtype"})) {
    state.dtype = stated;
  }
  // These follow from the keys that were read.
  config.Ignore(
      "mamba_n_heads mamba_d_head mamba_headdim n_mamba_heads mamba_expand mamba_n_groups conv_dim "
      "conv_dim_out linear_head_dim linear_num_heads linear_conv_kernel_dim "
      "num_kv_heads_for_linear_attn");
  return state;
}

void IgnoreRecurrentState(const Section& config, const Family& family) {
  if (family.recurrence == Recurrence::kByKeys) return;
  for (const std::string& key : config.Unread()) {
    for (const char* start : {"mamba_", "linear_", "conv", "ssm_", "short_conv", "lru_"}) {
      if (key.starts_with(start)) config.Ignore(key);
    }
  }
}

}  // namespace kvtier::internal
