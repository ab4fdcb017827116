#pragma once

#include <nlohmann/json.hpp>

#include <string>

#include "absl/strings/str_replace.h"

namespace kvtier::tools {

// `value` on one line, with a space after each colon and comma, and U+FFFD for what is not UTF-8.
inline std::string JsonLine(const nlohmann::ordered_json& value) {
  const std::string lines =
      value.dump(0, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
  return absl::StrReplaceAll(lines, {{",\n", ", "}, {"\n", ""}});
}

}  // namespace kvtier::tools
