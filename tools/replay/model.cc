#include "replay/model.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "common/errors.h"

namespace kvtier::tools::replay {
namespace {

struct BuiltIn {
  const char* name;
  const char* config;
};

constexpr BuiltIn kBuiltIns[] = {
    {"tiny", R"({"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 8})"},
    {"small", R"({"num_hidden_layers": 8, "num_key_value_heads": 2, "head_dim": 64})"},
    {"llama-8b", R"({"num_hidden_layers": 32, "num_key_value_heads": 8, "head_dim": 128})"},
    {"llama-70b", R"({"num_hidden_layers": 80, "num_key_value_heads": 8, "head_dim": 128})"},
    {"deepseek-v3", R"({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64})"},
};

int64_t PageBytesOf(const ModelGeometry& geometry, GroupKind kind) {
  int64_t bytes = 0;
  for (const LayerGroup& group : geometry.groups()) {
    if (group.kind == kind) bytes += group.geometry.page_bytes();
  }
  return bytes;
}

}  // namespace

int64_t Model::full_bytes_per_token() const {
  return PageBytesOf(geometry, GroupKind::kFull) / geometry.page_size();
}

int64_t Model::window_bytes_per_token() const {
  return (PageBytesOf(geometry, GroupKind::kWindow) + PageBytesOf(geometry, GroupKind::kChunked)) /
         geometry.page_size();
}

int64_t Model::state_bytes() const { return PageBytesOf(geometry, GroupKind::kRecurrent); }

int64_t Model::window_tokens() const {
  return std::ranges::max(geometry.groups(), {}, &LayerGroup::window).window;
}

int64_t Model::page_bytes() const {
  const int64_t token_bytes = full_bytes_per_token() + window_bytes_per_token();
  return token_bytes > 0 ? token_bytes * geometry.page_size() : state_bytes();
}

std::string BuiltInModels() {
  std::string names;
  for (const BuiltIn& model : kBuiltIns) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", model.name);
  }
  return names;
}

absl::StatusOr<Model> LoadModel(const std::string& model, const ModelConfigOptions& options) {
  for (const BuiltIn& known : kBuiltIns) {
    if (!absl::EqualsIgnoreCase(model, known.name)) continue;
    ASSIGN_OR_RETURN(ModelGeometry geometry,
                     At("--model", ParseModelConfig(known.config, options)));
    return Model{known.name, std::move(geometry)};
  }
  std::error_code absent;
  if (model != "-" && !std::filesystem::exists(model, absent)) {
    return BadInput("--model: ", model, " is neither a file nor one of ", BuiltInModels());
  }
  ASSIGN_OR_RETURN(ModelGeometry geometry, ReadModelConfig(model, options));
  if (model == "-") return Model{"standard input", std::move(geometry)};
  return Model{std::filesystem::is_directory(model, absent) ? model + "/config.json" : model,
               std::move(geometry)};
}

}  // namespace kvtier::tools::replay
