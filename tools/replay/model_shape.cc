#include "replay/model_shape.h"

#include <sys/stat.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "common/errors.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {
namespace {

struct BuiltIn {
  const char* name;
  std::variant<MhaShape, MlaShape> attention;
};

constexpr BuiltIn kBuiltIns[] = {
    {"tiny", MhaShape{.layers = 2, .kv_heads = 1, .head_dim = 8}},
    {"small", MhaShape{.layers = 8, .kv_heads = 2, .head_dim = 64}},
    {"llama-8b", MhaShape{.layers = 32, .kv_heads = 8, .head_dim = 128}},
    {"llama-70b", MhaShape{.layers = 80, .kv_heads = 8, .head_dim = 128}},
    {"deepseek-v3", MlaShape{.layers = 61, .latent_dim = 512, .rope_dim = 64}},
};

// Every rank holds the whole latent.
absl::StatusOr<KvGeometry> RankGeometry(MlaShape shape, int /*ranks*/, int page_size) {
  shape.page_size = page_size;
  return KvGeometry::Mla(shape);
}

// Ranks split the heads. Where there are more ranks than heads, several hold the same one.
absl::StatusOr<KvGeometry> RankGeometry(MhaShape shape, int ranks, int page_size) {
  if (shape.kv_heads % ranks != 0 && ranks % shape.kv_heads != 0) {
    return BadInput("--tp is ", ranks, "; it must be a divisor or a multiple of the model's ",
                    shape.kv_heads, " KV heads");
  }
  shape.kv_heads = std::max(shape.kv_heads / ranks, 1);
  shape.page_size = page_size;
  return KvGeometry::Mha(shape);
}

}  // namespace

absl::StatusOr<KvGeometry> ModelShape::Geometry(int ranks, int page_size) const {
  ASSIGN_OR_RETURN(
      KvGeometry geometry,
      std::visit([&](auto shape) { return RankGeometry(shape, ranks, page_size); }, attention));
  if (index_bytes == 0) return geometry;
  std::vector<PlaneSpec> index(geometry.layers());
  for (int layer = 0; layer < geometry.layers(); ++layer) {
    index[layer] = {.layer = layer, .page_bytes = index_bytes * page_size, .token_rows = true};
  }
  return geometry.WithSidePlanes(index);
}

std::string BuiltInModels() {
  std::string names;
  for (const BuiltIn& model : kBuiltIns) {
    absl::StrAppend(&names, names.empty() ? "" : ", ", model.name);
  }
  return names;
}

absl::StatusOr<ModelShape> LoadModelShape(const std::string& model) {
  for (const BuiltIn& known : kBuiltIns) {
    if (absl::EqualsIgnoreCase(model, known.name)) return ModelShape{known.name, known.attention};
  }
  if (model == "-") return ReadModelConfig(model);
  struct stat info;
  if (stat(model.c_str(), &info) != 0) {
    return BadInput("--model: ", model, " is neither a file nor one of ", BuiltInModels());
  }
  return ReadModelConfig(S_ISDIR(info.st_mode) ? model + "/config.json" : model);
}

}  // namespace kvtier::tools::replay
