#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace kvtier::test {

inline constexpr char kNoRealTrace[] = "set KVTIER_TRACE to Mooncake's conversation_trace.jsonl";

// The path of Mooncake's conversation trace, if this machine has it.
inline std::optional<std::string> RealTrace() {
  if (const char* path = std::getenv("KVTIER_TRACE")) return path;
  return std::nullopt;
}

}  // namespace kvtier::test
