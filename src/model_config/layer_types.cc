#include "model_config/layer_types.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kvtier/geometry.h"

namespace kvtier::internal {
namespace {

using Types = std::vector<LayerType>;
using TypeNames = std::initializer_list<std::pair<absl::string_view, char>>;

constexpr int kMaxLayers = KvGeometry::kMaxPlanes / 2;
constexpr int kMaxInt = std::numeric_limits<int>::max();

// The older ways to say what a list of layer types says.
constexpr char kPatternKeys[] =
    "_sliding_window_pattern attn_layer_indices attn_layer_offset attn_layer_period "
    "attn_type_list block_types full_attention_interval full_attn_idxs "
    "global_attention_every_n_layers global_attn_every_n_layers hybrid_layer_pattern "
    "hybrid_override_pattern interleaved_sliding_window layer_group_size max_window_layers "
    "local_layer_ids prefix_dense_sliding_window_pattern sliding_window_pattern";

template <typename Letter>
Types ForEach(int layers, Letter letter_of) {
  Types types;
  for (int i = 0; i < layers; ++i) types.push_back(static_cast<LayerType>(letter_of(i)));
  return types;
}

bool Has(const std::vector<int>& list, int value) {
  return std::ranges::find(list, value) != list.end();
}

template <typename T>
std::vector<T> CutToLayers(const Section& config, const std::string& key, std::vector<T> list,
                           int layers) {
  const int drafts =
      config.Whole({"num_nextn_predict_layers", "num_mtp_layers"}, 0, kMaxLayers).value_or(0);
  if (std::ssize(list) != layers && std::ssize(list) != layers + drafts) {
    config.Fail(key,
                absl::StrCat("has ", list.size(), " entries; the model has ", layers, " layers"));
  }
  list.resize(layers);
  return list;
}

// A letter for each entry under `key`.
std::string Spell(const Section& config, const std::string& key, TypeNames names) {
  std::string letters;
  for (const std::string& word : config.Words({key}).value_or(std::vector<std::string>())) {
    const auto* name = std::ranges::find(names, word, &TypeNames::value_type::first);
    if (name == names.end()) {
      config.Fail(key, absl::StrCat("has \"", absl::CHexEscape(word.substr(0, 40)),
                                    "\", a kind of layer whose cache is not known"));
      return "F";
    }
    letters += name->second;
  }
  if (letters.empty() || letters.size() > kMaxLayers) {
    config.Fail(key, absl::StrCat("must list from 1 to ", kMaxLayers, " layers"));
    return "F";
  }
  return letters;
}

// The key that lists every layer's type, and what it says.
std::optional<std::pair<std::string, std::string>> FindList(const Section& config) {
  const auto list = [&](const std::string& key, TypeNames names) {
    config.Ignore(kPatternKeys);
    return std::pair(key, Spell(config, key, names));
  };
  if (const auto key = config.Find({"layer_types", "layers_block_type"})) {
    return list(*key, {{"full_attention", 'F'},
                       {"attention", 'F'},
                       {"indexed_attention", 'I'},
                       {"deepseek_sparse_attention", 'I'},
                       {"minimax_m3_sparse", 'I'},
                       {"sliding_attention", 'S'},
                       {"chunked_attention", 'C'},
                       {"linear_attention", 'R'},
                       {"mamba", 'R'},
                       {"conv", 'R'},
                       {"hybrid", 'H'},
                       {"hybrid_sliding", 'W'},
                       {"mlp", '-'},
                       {"moe", '-'}});
  }
  if (const auto key = config.Find({"hybrid_override_pattern"})) {
    return list(*key, {{"*", 'F'}, {"m", 'R'}, {"e", '-'}, {"-", '-'}});
  }
  if (const auto key = config.Find({"attn_type_list"})) return list(*key, {{"0", 'R'}, {"1", 'F'}});
  if (const auto key = config.Find({"hybrid_layer_pattern"})) {
    return list(*key, {{"0", 'F'}, {"1", 'S'}});
  }
  if (const auto key = config.Find({"attention_layers"})) {
    return list(*key, {{"global", 'F'}, {"local", 'S'}});
  }
  return std::nullopt;
}

std::optional<int> CountLayers(const Section& config, const Family& family) {
  if (family.quirk == Quirk::kDoubleLayers) {
    if (const auto pairs = config.Whole({"num_layers"}, 1, kMaxLayers / 2)) return 2 * *pairs;
  }
  const std::optional<int> layers = config.Agreed(
      {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers"}, 1,
      kMaxLayers);
  if (family.quirk != Quirk::kCycledLayers) return layers;
  const int runs =
      config.Required({"H_cycles"}, 1, 64) * (config.Required({"L_cycles"}, 1, 64) + 1);
  // A config with this key has counted the runs already.
  if (!layers || config.Find({"num_layers_per_stack"})) return layers;
  if (*layers * runs <= kMaxLayers) return *layers * runs;
  config.Fail("H_cycles", absl::StrCat("makes more layers than the limit of ", kMaxLayers));
  return 1;
}

// The types that an object of its own gives: Kimi's linear layers, or MiniMax's sparse ones.
std::optional<Types> FindInObjects(const Section& config, int layers) {
  if (const std::optional<Section> linear = config.Enter({"linear_attn_config"})) {
    if (const auto counted_from_1 = linear->Wholes({"kda_layers"}, 1, kMaxLayers)) {
      return ForEach(layers, [&](int i) { return Has(*counted_from_1, i + 1) ? 'R' : 'F'; });
    }
  }
  if (const std::optional<Section> sparse = config.Enter({"sparse_attention_config"})) {
    const auto is_sparse =
        ReadPerLayer(sparse->Over(config), "sparse_attention_freq", layers, 0, 1);
    if (is_sparse && sparse->Flag({"use_sparse_attention"}) != false) {
      return ForEach(layers, [&](int i) { return (*is_sparse)[i] ? 'I' : 'F'; });
    }
  }
  return std::nullopt;
}

Types Uniform(const Section& config, const Family& family, int layers) {
  const int longest = config.Whole({"max_position_embeddings"}, 1, kMaxInt).value_or(kMaxInt);
  char letter = 'F';
  if (ReadWindow(config).value_or(kMaxInt) < longest) {
    letter = 'S';
  } else if (config.Whole({"attention_chunk_size"}, 1, kMaxInt).value_or(kMaxInt) < longest) {
    letter = 'C';
  }
  if (letter == 'F') {
    config.Ignore("max_window_layers sliding_window_pattern");
  } else if ((!family.known() && config.Find({"model_type"})) ||
             config.Find({"kv_lora_rank", "index_head_dim"})) {
    config.Fail(
        letter == 'S' ? "sliding_window" : "attention_chunk_size",
        "is set, but which layers of this model_type have it is not known; add layer_types");
  }
  return Types(layers, static_cast<LayerType>(letter));
}

Types Cycle(const Section& config, const Family& family, int layers) {
  if (family.recurrence == Recurrence::kConvolvedKv) {
    if (const auto local = config.Wholes({"local_layer_ids"}, 0)) {
      return ForEach(layers, [&](int i) { return Has(*local, i) ? 'W' : 'H'; });
    }
  }
  std::string cycle(family.cycle);
  const std::optional<std::string> blocks = family.recurrence == Recurrence::kGatedLinearUnit
                                                ? config.Find({"block_types", "_block_types"})
                                                : std::nullopt;
  if (blocks) {
    cycle = Spell(config, *blocks, {{"recurrent", 'R'}, {"attention", 'S'}});
  } else if (const std::string key(family.period_key); !key.empty()) {
    if (config.Word({key}).starts_with('l')) {
      cycle = Spell(config, key, {{"l", 'S'}, {"g", 'F'}});
    } else if (const std::optional<int> period = config.Whole({key}, 0, kMaxLayers)) {
      const size_t others = std::max(*period - 1, 0);
      cycle = cycle.front() == 'F' ? 'F' + std::string(others, cycle.back())
                                   : std::string(others, cycle.front()) + 'F';
    }
    config.Ignore("_" + key);
  }
  if (!ReadWindow(config)) std::ranges::replace(cycle, 'S', 'F');
  return ForEach(layers, [&](int i) { return cycle[i % cycle.size()]; });
}

Types ApplyRule(const Section& config, const Family& family, int layers) {
  const char windowed = ReadWindow(config) ? 'S' : 'F';
  switch (family.rule) {
    case LayerRule::kUniform:
      return Uniform(config, family, layers);
    case LayerRule::kCycle:
      return Cycle(config, family, layers);
    case LayerRule::kLateWindows: {
      const int first = config.Whole({"max_window_layers"}, 0).value_or(layers);
      return ForEach(layers, [&](int i) { return i >= first ? windowed : 'F'; });
    }
    case LayerRule::kEarlyWindows: {
      const int end = config.Whole({"max_window_layers"}, 0).value_or(0);
      return ForEach(layers, [&](int i) { return i < end && i % 2 == 0 ? windowed : 'F'; });
    }
    case LayerRule::kChunksWithRope: {
      const std::vector<int> rope = ReadRopeLayers(config, layers);
      const char chunked = config.Find({"attention_chunk_size"}) ? 'C' : 'F';
      return ForEach(layers, [&](int i) { return rope[i] ? chunked : 'F'; });
    }
    case LayerRule::kWindowsWithoutRope: {
      const std::vector<int> rope = ReadRopeLayers(config, layers);
      config.Ignore("max_window_layers");
      return ForEach(layers, [&](int i) { return rope[i] ? 'F' : windowed; });
    }
    case LayerRule::kAttentionListed: {
      const auto full = config.Wholes({"attn_layer_indices", "full_attn_idxs"}, 0);
      if (!full) return Cycle(config, family, layers);
      return ForEach(layers, [&](int i) { return Has(*full, i) ? 'F' : 'R'; });
    }
    case LayerRule::kAttentionPeriodic: {
      const int period = config.Required({"attn_layer_period"});
      const int offset = config.Required({"attn_layer_offset"}, 0, period - 1);
      return ForEach(layers, [&](int i) { return i % period == offset ? 'F' : 'R'; });
    }
    case LayerRule::kHybridPeriodic: {
      const int period = config.Required({"attn_layer_period"});
      const int offset = config.Required({"attn_layer_offset"}, 0);
      return ForEach(layers, [&](int i) {
        return i == 2 || (i > 2 && (i - 3) % period == offset) ? 'H' : 'R';
      });
    }
    case LayerRule::kListed:
      config.Fail("layer_types", "is missing");
  }
  return Types(layers, LayerType::kFull);
}

// Further passes over the middle layers count as layers after the last, as in transformers' cache.
void AddLoops(const Section& config, Types& types) {
  const int layers = std::ssize(types);
  const int begin = config.Required({"loop_layer_index_start", "n_input_layers"}, 0, layers);
  const int end = config.Find({"loop_layer_index_end"})
                      ? config.Required({"loop_layer_index_end"}, begin, layers)
                      : layers - config.Required({"n_output_layers"}, 0, layers - begin);
  config.Whole({"n_recurrent_layers"}, end - begin, end - begin);
  if (const std::string mode = config.Word({"recurrent_kv_cache_mode"});
      !mode.empty() && mode != "per_loop") {
    config.Fail("recurrent_kv_cache_mode", "makes the KV depend on where a step began");
  }
  const Types middle(types.begin() + begin, types.begin() + end);
  const int passes = config.Required({"loop_num_passes", "n_recurrent_loops"}, 1,
                                     1 + (kMaxLayers - layers) / std::max(end - begin, 1));
  for (int pass = 1; pass < passes; ++pass) types.insert(types.end(), middle.begin(), middle.end());
  // Dory's files count each MLP as a layer, and its code does not.
  if (types.front() != LayerType::kNothing) std::erase(types, LayerType::kNothing);
}

}  // namespace

std::vector<LayerType> ReadLayerTypes(const Section& config, const Family& family) {
  const std::optional<int> stated = CountLayers(config, family);
  Types types;
  if (const auto list = FindList(config)) {
    const std::string& letters = list->second;
    types = ForEach(std::ssize(letters), [&](int i) { return letters[i]; });
    types = CutToLayers(config, list->first, types, stated.value_or(std::ssize(letters)));
  } else {
    if (!stated) config.Fail("num_hidden_layers", "is missing");
    const std::optional<Types> found = FindInObjects(config, stated.value_or(1));
    types = found ? *found : ApplyRule(config, family, stated.value_or(1));
  }

  if (family.quirk == Quirk::kGlobalHeads ||
      (family.quirk == Quirk::kLastLayerFull && !config.Find({"layer_types"}))) {
    types.back() = LayerType::kFull;
  }
  if (family.quirk == Quirk::kLoopedMiddle) AddLoops(config, types);
  if (config.Flag({"use_dsa"}) == false) {
    std::ranges::replace(types, LayerType::kIndexed, LayerType::kFull);
  } else if (config.Whole({"index_head_dim"}, 0) > 0 && family.quirk != Quirk::kPlainIndex &&
             std::ranges::find(types, LayerType::kIndexed) == types.end()) {
    std::ranges::replace(types, LayerType::kFull, LayerType::kIndexed);
  }
  return types;
}

std::optional<int> ReadWindow(const Section& config) {
  const std::optional<int> window = config.Agreed(
      {"sliding_window", "sliding_window_size", "attention_window_size", "local_attention_window"},
      -1, kMaxInt);
  if (config.Flag({"use_sliding_window"}) == false || window <= 0) return std::nullopt;
  return window;
}

std::optional<std::vector<int>> ReadPerLayer(const Section& config, const std::string& key,
                                             int layers, int low, int high) {
  std::optional<std::vector<int>> list = config.Wholes({key}, low, high);
  if (!list || list->empty()) return std::nullopt;
  return CutToLayers(config, key, *std::move(list), layers);
}

std::vector<int> ReadRopeLayers(const Section& config, int layers) {
  // Despite the key's name, 1 stands for a layer that has them.
  if (auto listed = ReadPerLayer(config, "no_rope_layers", layers, 0, 1)) return *listed;
  const int interval = config.Whole({"no_rope_layer_interval"}).value_or(4);
  std::vector<int> rope(layers);
  for (int i = 0; i < layers; ++i) rope[i] = (i + 1) % interval != 0;
  return rope;
}

std::vector<bool> ReadIndexers(const Section& config, int layers) {
  const int period = std::max(config.Whole({"index_topk_freq"}, 0).value_or(1), 1);
  const int offset = config.Whole({"index_skip_topk_offset"}, 0).value_or(2);
  std::vector<bool> own;
  if (const auto key = config.Find({"indexer_types", "index_topk_pattern"})) {
    for (const char letter :
         Spell(config, *key, {{"full", 'F'}, {"f", 'F'}, {"shared", '-'}, {"s", '-'}})) {
      own.push_back(letter == 'F');
    }
    return CutToLayers(config, *key, own, layers);
  }
  for (int i = 0; i < layers; ++i) own.push_back(std::max(i - offset + 1, 0) % period == 0);
  return own;
}

std::vector<int> ReadKvSources(const Section& config, const std::vector<LayerType>& types) {
  const int layers = std::ssize(types);
  std::string key = "kv_source_layers";
  std::vector<int> sources(layers);
  if (const auto listed = ReadPerLayer(config, key, layers, 0, layers - 1)) {
    sources = *listed;
  } else if (config.Flag({"use_cla"}) == true) {
    key = "cla_share_factor";
    const int run = config.Required({key});
    for (int i = 0; i < layers; ++i) sources[i] = i - i % run;
  } else {
    // Each of the last layers reads the last unshared layer of its type.
    key = "num_kv_shared_layers";
    if (config.Flag({"use_cla"}) == false) config.Ignore("cla_share_factor");
    std::iota(sources.begin(), sources.end(), 0);
    const int unshared = layers - config.Whole({key}, 0, layers - 1).value_or(0);
    for (int i = unshared; i < layers; ++i) {
      sources[i] = unshared - 1;
      while (sources[i] > 0 && types[sources[i]] != types[i]) --sources[i];
    }
  }
  for (int i = 0; i < layers; ++i) {
    if (sources[i] > i || types[sources[i]] != types[i] || sources[sources[i]] != sources[i]) {
      config.Fail(key, absl::StrCat("leaves layer ", i, " with no earlier KV of its type to read"));
    }
  }
  return sources;
}

}  // namespace kvtier::internal
