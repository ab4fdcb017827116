#include "model_config/dtypes.h"

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace kvtier::internal {

std::optional<DType> ReadDType(const Section& config, Section::Keys keys) {
  const std::optional<std::string> key = config.Find(keys);
  if (!key) return std::nullopt;
  const std::string word = config.Word(keys);
  const absl::string_view name = absl::StripPrefix(word, "torch.");
  if (name == "bfloat16" || name == "bf16") return DType::kBFloat16;
  if (name == "float16" || name == "fp16" || name == "half") return DType::kFloat16;
  if (name == "float32" || name == "fp32" || name == "float") return DType::kFloat32;
  if (name == "float8_e4m3fn" || name == "fp8_e4m3" || name == "fp8") return DType::kFloat8E4M3;
  if (name == "float8_e5m2" || name == "fp8_e5m2") return DType::kFloat8E5M2;
  if (name != "auto") {
    config.Fail(*key, absl::StrCat("is \"", absl::CHexEscape(word.substr(0, 40)), "\"; it must be ",
                                   "bfloat16, float16, float32, float8_e4m3fn or float8_e5m2"));
  }
  return std::nullopt;
}

std::optional<DType> ReadQuantizedKv(const Section& quantization) {
  constexpr char kRemedy[] = "; give the KV dtype to go on";
  const Section section = quantization.Enter({"quantization"}).value_or(quantization);
  std::optional<DType> dtype;
  if (const auto key = section.Find({"kv_cache_scheme", "kv_cache_quant_algo"})) {
    std::string scheme = section.Word({*key});
    if (scheme.empty()) {
      const std::optional<Section> parts = section.Enter({*key});
      if (parts && parts->Word({"type"}) == "float" && parts->Whole({"num_bits"}) == 8 &&
          parts->Flag({"dynamic"}) != true) {
        scheme = "fp8";
      }
    }
    if (scheme == "fp8") {
      dtype = DType::kFloat8E4M3;
    } else if (scheme != "none") {
      section.Fail(*key, absl::StrCat("asks for KV other than fp8 with fixed scales", kRemedy));
    }
  }
  // Quark keeps its settings for the KV under `export`.
  for (const Section& part : {section, section.Enter({"export"}).value_or(section)}) {
    part.Ignore("min_kv_scale");
    for (const std::string& key : part.Unread()) {
      if (absl::StartsWith(key, "kv_") || absl::StrContains(key, "_kv")) {
        part.Fail(key, absl::StrCat("may change the KV's dtype, and is not understood", kRemedy));
      }
    }
  }
  return dtype;
}

}  // namespace kvtier::internal
