#include "kvtier/model_config.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>
#include <utility>
#include <vector>

#include "core/status.h"
#include "model_config/attention.h"
#include "model_config/dtypes.h"
#include "model_config/families.h"
#include "model_config/layer_types.h"
#include "model_config/recurrent_state.h"
#include "model_config/refusals.h"
#include "model_config/section.h"
#include "text/line_reader.h"

namespace kvtier::internal {
namespace {

constexpr int kMaxRanks = 1 << 16;

// Every rank holds the whole latent.
absl::StatusOr<KvGeometry> RankGeometry(const MlaShape& shape, int /*ranks*/) {
  return KvGeometry::Mla(shape);
}

// Ranks split the heads. Where there are more ranks than heads, several hold the same one.
absl::StatusOr<KvGeometry> RankGeometry(MhaShape shape, int ranks) {
  if (shape.kv_heads % ranks != 0 && ranks % shape.kv_heads != 0) {
    return InvalidArgument("there are ", ranks, " ranks; that must be a divisor or a multiple of ",
                           "the model's ", shape.kv_heads, " KV heads");
  }
  shape.kv_heads = std::max(shape.kv_heads / ranks, 1);
  return KvGeometry::Mha(shape);
}

// One group for each kind, window and shape among `layers`.
absl::StatusOr<std::vector<LayerGroup>> GroupAttention(std::vector<std::optional<Attention>> layers,
                                                       DType dtype,
                                                       const ModelConfigOptions& options) {
  std::vector<LayerGroup> groups;
  for (const std::optional<Attention>& first : layers) {
    if (!first) continue;
    const Attention like = *first;
    std::vector<int> members;
    std::vector<PlaneSpec> index;
    for (int i = 0; i < std::ssize(layers); ++i) {
      std::optional<Attention>& layer = layers[i];
      if (!layer || layer->kind != like.kind || layer->window != like.window ||
          layer->shape != like.shape) {
        continue;
      }
      if (layer->index_bytes > 0) {
        index.push_back({.layer = static_cast<int>(members.size()),
                         .page_bytes = layer->index_bytes * options.page_size,
                         .token_rows = true});
      }
      members.push_back(i);
      layer.reset();
    }
    const auto geometry_of = [&](auto shape) {
      shape.layers = static_cast<int>(members.size());
      shape.dtype = dtype;
      shape.page_size = options.page_size;
      return RankGeometry(shape, options.ranks);
    };
    KVTIER_ASSIGN_OR_RETURN(const KvGeometry plain, std::visit(geometry_of, like.shape));
    KVTIER_ASSIGN_OR_RETURN(KvGeometry geometry, plain.WithSidePlanes(index));
    groups.push_back({std::move(geometry), like.kind, like.window, std::move(members)});
  }
  std::ranges::stable_sort(groups, {}, &LayerGroup::kind);
  return groups;
}

// `states` has one for each of `layers`, all of one dtype.
absl::StatusOr<LayerGroup> GroupStates(const std::vector<RecurrentState>& states,
                                       std::vector<int> layers, DType model_dtype,
                                       const ModelConfigOptions& options) {
  const DType dtype = options.state_dtype.value_or(states[0].dtype.value_or(model_dtype));
  std::vector<PlaneSpec> planes;
  for (int i = 0; i < std::ssize(layers); ++i) {
    for (const int64_t bytes :
         {states[i].convolution * DTypeBytes(model_dtype), states[i].state * DTypeBytes(dtype)}) {
      if (bytes > 0) planes.push_back({.layer = i, .page_bytes = bytes});
    }
  }
  KVTIER_ASSIGN_OR_RETURN(
      KvGeometry geometry,
      KvGeometry::FromPlanes(planes, states[0].state > 0 ? dtype : model_dtype, options.page_size));
  return LayerGroup{std::move(geometry), GroupKind::kRecurrent, 0, std::move(layers)};
}

// A config's text model, and the config around it, which may be the same.
class ModelReader {
 public:
  explicit ModelReader(const Section& top) : top_(top), text_(top) {
    std::string type = top.Word({"model_type"});
    const Section thinker = top.Enter({"thinker_config"}).value_or(top);
    const std::optional<Section> text =
        thinker.Enter({"text_config", "llm_config", "language_config"});
    nested_ = text.has_value();
    text_ = text.value_or(thinker);
    RefuseOtherModels(top_);
    if (const std::string own = text_.Word({"model_type"}); !own.empty()) type = own;
    family_ = FindFamily(type);
    is_foreign_ = !type.empty() && !family_.known();
    text_.AddDefaults(family_.defaults);
    if (nested_) text_.AddDefaults(NestedDefaults(type));
    text_.Ignore(family_.ignored);
    RefuseOtherModels(text_);
  }

  // `quantization` is a file that stands in for a quantization_config that is absent.
  absl::StatusOr<ModelGeometry> Read(const ModelConfigOptions& options,
                                     const std::optional<Section>& quantization) const {
    const Section::Keys dtype_keys = {"dtype", "torch_dtype"};
    const DType model_dtype = ReadDType(text_, dtype_keys)
                                  .value_or(ReadDType(top_, dtype_keys).value_or(DType::kBFloat16));
    KVTIER_ASSIGN_OR_RETURN(const std::optional<DType> kv_dtype, KvDType(options, quantization));

    const std::vector<LayerType> types = ReadLayerTypes(text_, family_);
    KVTIER_RETURN_IF_ERROR(top_.status());
    std::vector<std::optional<Attention>> attention =
        ReadAttention(text_, family_, types, model_dtype);
    const std::vector<SharedLayer> shared = ShareLayers(types, attention);
    std::vector<int> recurrent;
    std::vector<RecurrentState> states;
    for (int i = 0; i < std::ssize(types) && top_.status().ok(); ++i) {
      if (!HasState(types[i])) continue;
      recurrent.push_back(i);
      states.push_back(ReadRecurrentState(text_, family_, attention[i], options.ranks));
    }
    if (recurrent.empty()) IgnoreRecurrentState(text_, family_);
    RefuseUnknownKeys(text_, is_foreign_ ? Doubt::kAll : Doubt::kStructure);
    if (nested_) {
      // Some configs repeat the text model's keys at the top.
      for (const std::string& key : top_.Unread()) {
        if (text_.Find({key})) top_.Ignore(key);
      }
      RefuseUnknownKeys(top_, Doubt::kCache);
    }
    KVTIER_RETURN_IF_ERROR(top_.status());

    KVTIER_ASSIGN_OR_RETURN(
        std::vector<LayerGroup> groups,
        GroupAttention(std::move(attention), kv_dtype.value_or(model_dtype), options));
    if (!recurrent.empty()) {
      KVTIER_ASSIGN_OR_RETURN(LayerGroup group,
                              GroupStates(states, recurrent, model_dtype, options));
      groups.push_back(std::move(group));
    }
    if (groups.empty()) return InvalidArgument("none of the model's layers keeps a cache");
    return ModelGeometry::Create(std::move(groups), shared, static_cast<int>(types.size()));
  }

 private:
  // Nothing stands for the model's dtype.
  absl::StatusOr<std::optional<DType>> KvDType(const ModelConfigOptions& options,
                                               const std::optional<Section>& file) const {
    const Section::Keys keys = {"quantization_config", "compression_config", "quantization"};
    std::optional<Section> quantization = top_.Enter(keys);
    const std::optional<Section> of_text = text_.Enter(keys);
    if (!quantization) quantization = of_text ? of_text : file;
    const Section both = text_.Over(top_);
    both.Ignore("kv_cache_dtype");
    const bool quantizes = both.Word({"cache_implementation"}).ends_with("quantized");
    if (options.kv_dtype) return options.kv_dtype;
    if (quantizes)
      both.Fail("cache_implementation", "asks for quantised KV; give the KV dtype to go on");
    const std::optional<DType> stated = ReadDType(both, {"kv_cache_dtype"});
    if (stated || !quantization) return stated;
    const std::optional<DType> dtype = ReadQuantizedKv(*quantization);
    KVTIER_RETURN_IF_ERROR(quantization->status());
    return dtype;
  }

  // Takes the layers that read another's KV out of `attention`.
  std::vector<SharedLayer> ShareLayers(const std::vector<LayerType>& types,
                                       std::vector<std::optional<Attention>>& attention) const {
    std::vector<SharedLayer> shared;
    const std::vector<int> sources = ReadKvSources(text_, types);
    for (int i = 0; i < std::ssize(types); ++i) {
      if (sources[i] == i || !attention[i]) continue;
      if (attention[i]->index_bytes > 0) {
        text_.Fail("kv_source_layers",
                   "shares the KV of a layer that keeps its own index, which "
                   "is not supported");
      }
      shared.push_back({i, sources[i]});
      attention[i].reset();
    }
    return shared;
  }

  Section top_;
  Section text_;
  bool nested_ = false;
  Family family_;
  // It names a model_type whose code is not known.
  bool is_foreign_ = false;
};

absl::StatusOr<ModelGeometry> ReadModel(const Section& config, const ModelConfigOptions& options,
                                        const std::optional<Section>& quantization) {
  KVTIER_RETURN_IF_ERROR(CheckRange("page_size", options.page_size, 1, KvGeometry::kMaxPageSize));
  KVTIER_RETURN_IF_ERROR(CheckRange("ranks", options.ranks, 1, kMaxRanks));
  return ModelReader(config).Read(options, quantization);
}

absl::Status CheckLength(const std::string& name, size_t bytes) {
  if (bytes <= LineReader::kMaxLineBytes) return absl::OkStatus();
  return InvalidArgument(name, " is longer than the limit of ", LineReader::kMaxLineBytes >> 20,
                         " MiB");
}

absl::StatusOr<Section> ReadSection(const std::string& path) {
  const auto close = [](std::FILE* file) {
    if (file != stdin) std::fclose(file);
  };
  const std::unique_ptr<std::FILE, decltype(close)> file(
      path == "-" ? stdin : std::fopen(path.c_str(), "rb"));
  if (!file) return InvalidArgument("cannot read ", path, ": ", std::strerror(errno));
  const auto read = [&](char* buffer, size_t size) -> absl::StatusOr<size_t> {
    const size_t count = std::fread(buffer, 1, size, file.get());
    if (std::ferror(file.get())) return InvalidArgument(std::strerror(errno));
    return count;
  };
  LineReader reader(path == "-" ? "standard input" : path, read);
  std::string text;
  for (std::string line;;) {
    KVTIER_ASSIGN_OR_RETURN(const bool found, reader.Next(line));
    if (!found) return Section::Parse(std::move(text), reader.name());
    absl::StrAppend(&text, line, "\n");
    KVTIER_RETURN_IF_ERROR(CheckLength(reader.name(), text.size()));
  }
}

}  // namespace
}  // namespace kvtier::internal

namespace kvtier {

absl::StatusOr<ModelGeometry> ParseModelConfig(std::string_view json,
                                               const ModelConfigOptions& options) {
  KVTIER_RETURN_IF_ERROR(internal::CheckLength("config", json.size()));
  KVTIER_ASSIGN_OR_RETURN(const auto config, internal::Section::Parse(std::string(json), "config"));
  return internal::ReadModel(config, options, std::nullopt);
}

absl::StatusOr<ModelGeometry> ReadModelConfig(const std::string& path,
                                              const ModelConfigOptions& options) {
  std::filesystem::path file = path;
  std::error_code absent;
  if (path != "-" && std::filesystem::is_directory(file, absent)) file /= "config.json";
  KVTIER_ASSIGN_OR_RETURN(const auto config, internal::ReadSection(file));

  std::optional<internal::Section> quantization;
  if (file.filename() == "config.json" &&
      std::filesystem::exists(file.replace_filename("hf_quant_config.json"), absent)) {
    KVTIER_ASSIGN_OR_RETURN(quantization, internal::ReadSection(file));
  }
  return internal::ReadModel(config, options, quantization);
}

}  // namespace kvtier
