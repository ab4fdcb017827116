#include "model_config/attention.h"

#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "core/arithmetic.h"
#include "model_config/refusals.h"

namespace kvtier::internal {
namespace {

constexpr int kMaxWindowTokens = 1 << 30;

const Section::Keys kWidthKeys = {"hidden_size", "n_embd", "d_model", "n_embed"};
const Section::Keys kQueryHeadKeys = {"num_attention_heads", "n_head", "n_heads", "num_heads",
                                      "attention_heads"};
const Section::Keys kKvHeadKeys = {
    "num_key_value_heads",  "num_kv_heads", "n_head_kv", "multi_query_group_num",
    "num_attention_groups", "n_kv_heads",   "kv_n_heads"};
const Section::Keys kHeadDimKeys = {"head_dim", "attention_head_dim", "kv_channels"};

// MPT and DBRX.
int ReadNestedKvHeads(const Section& nested, const Section& config) {
  const std::string type = nested.Word({"attn_type"});
  const std::optional<int> grouped = nested.Over(config).Whole({"kv_n_heads"});
  if (nested.Flag({"prefix_lm"}) == true) nested.Fail("prefix_lm", kNotCausal);
  if (ReadWindow(nested)) nested.Fail("sliding_window_size", "is not understood here");
  RefuseUnknownKeys(nested, Doubt::kStructure);
  if (type == "multiquery_attention") return 1;
  if (type == "grouped_query_attention" || (type.empty() && grouped))
    return nested.Over(config).Required({"kv_n_heads"});
  if (!type.empty() && type != "multihead_attention") {
    nested.Fail("attn_type", "is a kind of attention whose cache is not known");
  }
  return ReadQueryHeads(config);
}

int ReadKvHeads(const Section& config, const Family& family) {
  if (family.quirk == Quirk::kListedHeads) return 1;  // until ApplyLists
  // Falcon's old decoder names several KV heads, but uses one.
  if (config.Flag({"multi_query"}) == true && config.Flag({"new_decoder_architecture"}) != true)
    return 1;
  if (config.Flag({"multi_query_attention"}) == false) return ReadQueryHeads(config);
  if (const auto nested = config.Enter({"attn_config"})) return ReadNestedKvHeads(*nested, config);
  const std::optional<int> heads = config.Agreed(kKvHeadKeys);
  if (heads) return *heads;
  if (config.Flag({"multi_query_attention"}) == true)
    config.Fail("multi_query_group_num", "is missing");
  return ReadQueryHeads(config);
}

MhaShape ReadMha(const Section& config, const Family& family) {
  MhaShape shape{.kv_heads = ReadKvHeads(config, family), .head_dim = ReadHeadDim(config, family)};
  const int value_head_dim = config.Whole({"v_head_dim"}, 0).value_or(0);
  shape.value_head_dim = value_head_dim > 0 ? value_head_dim : shape.head_dim;
  return shape;
}

// Some families give their windows, or their full layers, heads of another shape.
void ReshapeByType(const Section& config, const Family& family, LayerType type, MhaShape& shape) {
  if (type == LayerType::kSliding) {
    if (family.quirk == Quirk::kDoubleWindowHeads) shape.kv_heads *= 2;
    shape.kv_heads = config.Whole({"swa_num_key_value_heads"}).value_or(shape.kv_heads);
    if (const std::optional<int> width = config.Whole({"swa_head_dim"})) {
      shape.head_dim = *width;
      shape.value_head_dim = config.Whole({"v_head_dim"}).value_or(*width);
    }
    shape.value_head_dim = config.Whole({"swa_v_head_dim"}).value_or(shape.value_head_dim);
  }
  const bool global_heads = family.quirk == Quirk::kGlobalHeads;
  if (type == LayerType::kFull && (global_heads || config.Find({"global_head_dim"}))) {
    shape.head_dim = shape.value_head_dim = config.Whole({"global_head_dim"}).value_or(512);
    const std::optional<int> heads = config.Whole({"num_global_key_value_heads"});
    if (heads && config.Flag({"attention_k_eq_v"}) == true) shape.kv_heads = *heads;
  }
}

// `by_type` is false if the config spells out each layer's departures itself.
std::variant<MhaShape, MlaShape> ReadShape(const Section& config, const Family& family,
                                           LayerType type, bool by_type) {
  if (!config.Find({"kv_lora_rank"}) || config.Flag({"use_mla"}) == false) {
    MhaShape shape = ReadMha(config, family);
    if (by_type) ReshapeByType(config, family, type, shape);
    return shape;
  }
  MlaShape shape{.latent_dim = config.Required({"kv_lora_rank"}),
                 .rope_dim = config.Required({"qk_rope_head_dim"}, 0)};
  if (by_type && type == LayerType::kSliding) {
    shape.latent_dim = config.Whole({"swa_kv_lora_rank"}).value_or(shape.latent_dim);
    shape.rope_dim = config.Whole({"swa_qk_rope_head_dim"}, 0).value_or(shape.rope_dim);
  }
  return shape;
}

// 0 if it is missing or off.
int ReadLayerWindow(const Section& config, const Family& family) {
  if (family.quirk == Quirk::kHalvedWindow) return config.Required({"local_attention"}, 2) / 2;
  if (family.quirk == Quirk::kWindowSize) return config.Required({"window_size"});
  return std::min(ReadWindow(config).value_or(0), kMaxWindowTokens);
}

int64_t ReadIndexBytes(const Section& config, const Family& family, DType model_dtype) {
  if (family.quirk != Quirk::kPlainIndex) {
    // An fp8 key, with an fp32 scale for each 128 elements.
    const int64_t width = config.Required({"index_head_dim"});
    return width + DivideUp(width, 128) * 4;
  }
  const std::optional<Section> sparse = config.Enter({"sparse_attention_config"});
  const Section source = sparse ? sparse->Over(config) : config;
  return int64_t{source.Required({"sparse_index_dim", "index_head_dim"})} * DTypeBytes(model_dtype);
}

// Each layer's own keys, by its number.
std::optional<std::map<int, Section>> ReadOverrides(const Section& config, int layers) {
  const std::optional<Section> all = config.Enter({"per_layer_config"});
  if (!all) return std::nullopt;
  std::map<int, Section> overrides;
  for (const std::string& key : all->Unread()) {
    int layer = 0;
    if (!absl::SimpleAtoi(key, &layer) || layer < 0 || layer >= layers) {
      all->Fail(key, "in per_layer_config is not the number of a layer");
    } else if (const std::optional<Section> own = all->Enter({key})) {
      overrides.emplace(layer, *own);
    }
  }
  return overrides;
}

// Searched architectures list each block. Leaves nothing in a layer without attention.
void ApplyBlocks(const Section& config, std::vector<std::optional<Attention>>& layers) {
  if (!config.Find({"block_configs"})) return;
  const std::vector<Section> blocks = config.Items("block_configs");
  if (blocks.size() != layers.size()) {
    config.Fail("block_configs", absl::StrCat("has ", blocks.size(), " entries; the model has ",
                                              layers.size(), " layers"));
    return;
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const std::optional<Section> block = blocks[i].Enter({"attention"});
    MhaShape* shape = layers[i] ? std::get_if<MhaShape>(&layers[i]->shape) : nullptr;
    if (!block || shape == nullptr) {
      config.Fail("block_configs", "has a block of a kind whose cache is not known");
    } else if (block->Flag({"no_op"}) == true || block->Flag({"replace_with_linear"}) == true) {
      layers[i].reset();
    } else {
      const int heads = ReadQueryHeads(config);
      const int in_group = block->Required({"n_heads_in_group"}, 1, heads);
      if (heads % in_group != 0) block->Fail("n_heads_in_group", "does not divide the heads");
      shape->kv_heads = heads / in_group;
      RefuseUnknownKeys(*block, Doubt::kAll);
    }
  }
}

// Lists with an entry for each layer.
void ApplyLists(const Section& config, const Family& family,
                std::vector<std::optional<Attention>>& layers) {
  const int count = std::ssize(layers);
  const bool listed = family.quirk == Quirk::kListedHeads;
  const std::string key = listed ? "num_kv_heads" : "num_key_value_heads_per_layer";
  const auto heads = ReadPerLayer(config, key, count, 1, Section::kMaxDimension);
  if (listed && !heads) config.Fail(key, "is missing");
  const auto windows = ReadPerLayer(config, "sliding_windows", count, 0, kMaxWindowTokens);
  const std::vector<int> rope = family.quirk == Quirk::kNoRopeLayers ? ReadRopeLayers(config, count)
                                                                     : std::vector<int>(count, 1);
  for (int i = 0; i < count; ++i) {
    if (!layers[i]) continue;
    Attention& layer = *layers[i];
    if (auto* mha = std::get_if<MhaShape>(&layer.shape); mha && heads) mha->kv_heads = (*heads)[i];
    if (auto* mla = std::get_if<MlaShape>(&layer.shape); mla && !rope[i]) mla->rope_dim = 0;
    if (windows) {
      layer.window = (*windows)[i];
      layer.kind = layer.window > 0 ? GroupKind::kWindow : GroupKind::kFull;
    }
  }
}

// Counts as understood the keys of attention that this model's layers may have no use for.
void IgnoreShapeKeys(const Section& config) {
  for (const Section::Keys keys : {kQueryHeadKeys, kKvHeadKeys, kHeadDimKeys}) config.Find(keys);
  config.Ignore(
      "v_head_dim sliding_window sliding_window_size use_sliding_window attention_chunk_size "
      "index_head_dim multi_query multi_query_attention new_decoder_architecture");
  if (config.Flag({"use_mla"}) == false) config.Ignore("qk_rope_head_dim");
}

}  // namespace

std::vector<std::optional<Attention>> ReadAttention(const Section& config, const Family& family,
                                                    const std::vector<LayerType>& types,
                                                    DType model_dtype) {
  const int count = std::ssize(types);
  const auto overrides = ReadOverrides(config, count);
  const std::optional<Section> of_windows = config.Enter({"attention_other_setting"});
  const std::vector<bool> indexers = ReadIndexers(config, count);

  std::vector<std::optional<Attention>> layers(count);
  for (int i = 0; i < count && config.status().ok(); ++i) {
    const LayerType type = types[i] == LayerType::kSlidingHybrid ? LayerType::kSliding : types[i];
    if (type == LayerType::kRecurrent || type == LayerType::kNothing) continue;
    Section own = of_windows && type == LayerType::kSliding ? of_windows->Over(config) : config;
    if (overrides && overrides->contains(i)) own = overrides->at(i).Over(own);

    Attention& layer = layers[i].emplace();
    layer.shape = ReadShape(own, family, type, /*by_type=*/!overrides);
    if (type == LayerType::kSliding) {
      layer.kind = GroupKind::kWindow;
      layer.window = ReadLayerWindow(own, family);
      if (layer.window == 0) own.Fail("sliding_window", "is missing or off, but a layer has one");
    } else if (type == LayerType::kChunked) {
      layer.kind = GroupKind::kChunked;
      layer.window = own.Required({"attention_chunk_size"}, 1, kMaxWindowTokens);
    } else if (type == LayerType::kIndexed && indexers[i]) {
      layer.index_bytes = ReadIndexBytes(own, family, model_dtype);
    }
  }
  ApplyBlocks(config, layers);
  ApplyLists(config, family, layers);

  IgnoreShapeKeys(config);
  if (family.quirk == Quirk::kHalvedWindow) config.Ignore("local_attention");
  if (family.quirk == Quirk::kWindowSize) config.Ignore("window_size");
  if (family.known())
    config.Ignore(
        "swa_num_key_value_heads swa_head_dim swa_v_head_dim swa_kv_lora_rank "
        "swa_qk_rope_head_dim");
  if (overrides) {
    config.Ignore("global_head_dim num_global_key_value_heads");
    for (const auto& [layer, own] : *overrides) {
      if (own.Find({"skip"})) own.Fail("skip", "is not understood");
      IgnoreShapeKeys(own);
      RefuseUnknownKeys(own, Doubt::kAll);
    }
  }
  return layers;
}

int ReadHiddenSize(const Section& config) { return config.Required(kWidthKeys); }

int ReadQueryHeads(const Section& config) {
  const std::optional<int> heads = config.Agreed(kQueryHeadKeys);
  return heads ? *heads : config.Required(kQueryHeadKeys);
}

int ReadHeadDim(const Section& config, const Family& family) {
  const bool doubled = family.quirk == Quirk::kDoubleWidth;
  const std::optional<int> stated =
      doubled ? config.Whole({"head_dim", "attention_head_dim"}) : config.Agreed(kHeadDimKeys);
  if (stated) return *stated;
  const int width = ReadHiddenSize(config) * (doubled ? 2 : 1);
  const int heads = ReadQueryHeads(config);
  if (width % heads != 0) {
    config.Fail(config.Find(kWidthKeys).value_or("hidden_size"),
                absl::StrCat("is ", width, ", which ", heads,
                             " heads do not divide, and head_dim is missing"));
  }
  return width / heads;
}

}  // namespace kvtier::internal
