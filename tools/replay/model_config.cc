#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/errors.h"
#include "common/quantity.h"
#include "replay/document.h"
#include "replay/files.h"
#include "replay/model_shape.h"

namespace kvtier::tools::replay {
namespace {

using Keys = std::initializer_list<const char*>;

constexpr int64_t kMaxDimension = 1 << 20;

std::string Word(const nlohmann::json& value) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(TextOf(value)));
}

// The keys of one object. After an error, look-ups find nothing and status() says why.
class Section {
 public:
  Section(const Document& document, Field object)
      : document_(document), object_(std::move(object)) {}

  const absl::Status& status() const { return status_; }

  void Fail(const Field& field, absl::string_view cause) {
    status_.Update(document_.Error(field, cause));
  }

  // The first of `keys` that is set. They are the names that model families give one thing.
  std::optional<Field> Find(Keys keys) {
    for (const char* key : keys) {
      const absl::StatusOr<std::optional<Field>> field = document_.Find(object_, key);
      status_.Update(field.status());
      if (status_.ok() && field->has_value()) return *field;
    }
    return std::nullopt;
  }

  std::optional<int> Whole(Keys keys, int64_t low = 1, int64_t high = kMaxDimension) {
    const std::optional<Field> field = Find(keys);
    if (!field) return std::nullopt;
    const absl::StatusOr<int64_t> whole = document_.Whole(*field, low, high);
    status_.Update(whole.status());
    return whole.value_or(low);
  }

  int Required(Keys keys, int64_t high = kMaxDimension) {
    const std::optional<int> whole = Whole(keys, 1, high);
    if (!whole) Fail(object_, absl::StrCat(*keys.begin(), " is missing"));
    return whole.value_or(1);
  }

  std::optional<bool> Flag(Keys keys) {
    const std::optional<Field> field = Find(keys);
    if (!field) return std::nullopt;
    const std::string word = Word(*field->value);
    if (word == "true" || word == "1") return true;
    if (word != "false" && word != "0") Fail(*field, field->name + " must be true or false");
    return false;
  }

  // Moves to the object under one of `keys`, if there is one.
  Section Enter(Keys keys) {
    const std::optional<Field> nested = Find(keys);
    if (nested && !nested->value->is_object()) {
      Fail(*nested, nested->name + " must be an object");
    }
    return nested && status_.ok() ? Section(document_, *nested) : *this;
  }

 private:
  const Document& document_;
  const Field object_;
  absl::Status status_;
};

std::optional<DType> ReadDType(Section& config) {
  const std::optional<Field> field = config.Find({"dtype", "torch_dtype"});
  if (!field) return std::nullopt;
  const std::string word = Word(*field->value);
  const absl::string_view name = absl::StripPrefix(word, "torch.");
  if (name == "bfloat16" || name == "bf16") return DType::kBFloat16;
  if (name == "float16" || name == "fp16" || name == "half") return DType::kFloat16;
  if (name == "float32" || name == "fp32" || name == "float") return DType::kFloat32;
  if (name == "float8_e4m3fn") return DType::kFloat8E4M3;
  if (name == "float8_e5m2") return DType::kFloat8E5M2;
  if (name != "auto") {
    config.Fail(*field,
                absl::StrCat(field->name, " is ", Excerpt(TextOf(*field->value)), "; it must be ",
                             "bfloat16, float16, float32, float8_e4m3fn or float8_e5m2"));
  }
  return std::nullopt;
}

MhaShape ReadMha(Section& config, int layers, DType dtype) {
  const auto heads = [&] { return config.Required({"num_attention_heads", "n_head", "n_heads"}); };
  MhaShape shape{.layers = layers, .dtype = dtype};

  // Falcon's old decoder names several KV heads, but uses one.
  if (config.Flag({"multi_query"}) == true && config.Flag({"new_decoder_architecture"}) != true) {
    shape.kv_heads = 1;
  } else {
    const std::optional<int> grouped =
        config.Whole({"num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"});
    shape.kv_heads = grouped ? *grouped : heads();
  }

  if (const std::optional<int> head_dim = config.Whole({"head_dim", "kv_channels"})) {
    shape.head_dim = *head_dim;
  } else {
    const Keys width_keys = {"hidden_size", "n_embd", "d_model"};
    const int width = config.Required(width_keys);
    shape.head_dim = width / heads();
    if (const std::optional<Field> field = config.Find(width_keys); field && width % heads() != 0) {
      config.Fail(*field, absl::StrCat(field->name, " is ", width, ", which ", heads(),
                                       " heads do not divide, and head_dim is missing"));
    }
  }
  shape.value_head_dim = config.Whole({"v_head_dim"}).value_or(shape.head_dim);
  return shape;
}

// Refuses layers whose state is not KV for each of the sequence's own tokens.
void RefuseOtherLayers(Section& config) {
  constexpr char kReason[] = ", which kvtier cannot represent: it holds KV for each token";
  if (const std::optional<Field> types =
          config.Find({"layer_types", "layers_block_type", "block_types"})) {
    if (!types->value->is_array()) config.Fail(*types, types->name + " must be a list");
    for (const nlohmann::json& type : *types->value) {
      const std::string word = Word(type);
      if (word != "full_attention" && word != "attention" && word != "sliding_attention" &&
          word != "chunked_attention") {
        config.Fail(*types, absl::StrCat(types->name, " has ", Excerpt(word), " layers", kReason));
      }
    }
  }
  if (const std::optional<Field> sign =
          config.Find({"mamba_d_state", "ssm_state_size", "state_size", "ssm_cfg",
                       "hybrid_override_pattern", "attn_layer_period", "linear_attn_config",
                       "linear_conv_kernel_dim", "attn_type_list", "conv_L_cache"})) {
    config.Fail(*sign, absl::StrCat(sign->name, " shows layers with recurrent state ",
                                    "(Mamba or linear attention)", kReason));
  }
  std::optional<Field> cross = config.Find({"cross_attention_layers"});
  if (cross && (cross->value->is_primitive() || cross->value->empty())) cross.reset();
  if (config.Flag({"is_encoder_decoder"}) == true) cross = config.Find({"is_encoder_decoder"});
  if (cross) {
    config.Fail(*cross, absl::StrCat(cross->name, " shows cross-attention layers", kReason));
  }
}

// Layers that need less KV than the replay gives them.
std::vector<std::string> FindSmallerLayers(Section& config) {
  std::vector<std::string> warnings;
  const auto warn = [&](absl::string_view what) {
    warnings.push_back(absl::StrCat("the model has ", what,
                                    ", which kvtier cannot represent; they ",
                                    "count as full attention, so sizes are an upper bound"));
  };
  if (const std::optional<Field> types = config.Find({"layer_types"})) {
    for (const char* type : {"sliding_attention", "chunked_attention"}) {
      const auto count = std::count_if(types->value->begin(), types->value->end(),
                                       [&](const auto& one) { return Word(one) == type; });
      if (count > 0) warn(absl::StrCat(count, " ", type, " layers"));
    }
  } else if (config.Flag({"use_sliding_window"}) != false) {
    constexpr int64_t kAny = std::numeric_limits<int>::max();
    const int window =
        config.Whole({"sliding_window", "attention_chunk_size"}, -1, kAny).value_or(0);
    if (window > 0 && window < config.Whole({"max_position_embeddings"}, 1, kAny).value_or(kAny)) {
      warn(absl::StrCat("layers with a sliding window of ", window, " tokens"));
    }
  }
  if (const int shared = config.Whole({"num_kv_shared_layers"}, 0).value_or(0); shared > 0) {
    warn(absl::StrCat(shared, " layers that share another's KV"));
  }
  return warnings;
}

absl::StatusOr<Document> ReadDocument(const std::string& path) {
  ASSIGN_OR_RETURN(LineReader reader, LineReader::Open(path));
  std::string text;
  for (std::string line;;) {
    ASSIGN_OR_RETURN(const bool found, reader.Next(line));
    if (!found) return Document::Parse(std::move(text), reader.name(), 1);
    absl::StrAppend(&text, line, "\n");
    if (text.size() > LineReader::kMaxLineBytes) {
      return BadInput(reader.name(), ":", reader.line_number(),
                      ": the file is longer than the limit of ",
                      FormatBytes(LineReader::kMaxLineBytes));
    }
  }
}

}  // namespace

absl::StatusOr<ModelShape> ReadModelConfig(const std::string& path) {
  ASSIGN_OR_RETURN(const Document document, ReadDocument(path));
  Section top(document, document.root());
  Section config =
      top.Enter({"thinker_config"}).Enter({"text_config", "llm_config", "language_config"});

  RefuseOtherLayers(config);
  std::optional<DType> stated = ReadDType(config);
  if (!stated) stated = ReadDType(top);
  const DType dtype = stated.value_or(DType::kBFloat16);
  const int layers = config.Required({"num_hidden_layers", "n_layer", "n_layers", "num_layers"},
                                     KvGeometry::kMaxPlanes / 2);

  ModelShape model{.name = path == "-" ? "standard input" : path};
  if (const std::optional<int> latent = config.Whole({"kv_lora_rank"})) {
    model.attention = MlaShape{.layers = layers,
                               .latent_dim = *latent,
                               .rope_dim = config.Required({"qk_rope_head_dim"}),
                               .dtype = dtype};
  } else {
    model.attention = ReadMha(config, layers, dtype);
  }
  // An fp8 key, with an fp32 scale for each 128 elements.
  const int index_dim = config.Whole({"index_head_dim"}).value_or(0);
  model.index_bytes = index_dim + (index_dim + 127) / 128 * 4;
  model.warnings = FindSmallerLayers(config);

  RETURN_IF_ERROR(top.status());
  RETURN_IF_ERROR(config.status());
  return model;
}

}  // namespace kvtier::tools::replay
