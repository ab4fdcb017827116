#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtier::replay {

// A parsed value that remembers its line and its spelling, for messages.
struct Json {
  enum class Kind { kNull, kScalar, kArray, kObject };

  Kind kind = Kind::kNull;
  int64_t line = 0;
  std::string key;   // within an object
  std::string text;  // of a number, a string or a boolean, which are read alike
  std::vector<Json> children;
};

// One JSON text from a file. Every error starts with the file's name and a line.
class JsonDocument {
 public:
  static constexpr int kMaxDepth = 64;
  static constexpr int64_t kMaxValues = 1 << 21;

  // `text` is ASCII, starts on `first_line`, and must hold an object. Comments are allowed, and
  // so are NaN and Infinity as Python writes them.
  static absl::StatusOr<JsonDocument> Parse(std::string text, std::string file, int64_t first_line);

  const Json& root() const { return root_; }

  // The member `key` of `object`, or null if it is absent or null. Two that differ are an error.
  absl::StatusOr<const Json*> Find(const Json& object, absl::string_view key) const;
  // `value` as a whole number from `low` to `high`. `name` is for the message.
  absl::StatusOr<int64_t> Whole(const Json& value, absl::string_view name, int64_t low,
                                int64_t high) const;
  absl::Status Error(const Json& value, absl::string_view cause) const;

 private:
  std::string file_;
  Json root_;
};

// Builds the text of one object. Strings may hold any bytes.
class JsonWriter {
 public:
  JsonWriter& String(absl::string_view key, absl::string_view value);
  JsonWriter& Whole(absl::string_view key, int64_t value);
  // Null if absent or not finite.
  JsonWriter& Real(absl::string_view key, std::optional<double> value);
  // `json` is JSON already.
  JsonWriter& Raw(absl::string_view key, absl::string_view json);

  std::string Finish() const { return "{" + members_ + "}"; }

 private:
  std::string members_;
};

// `text` as a JSON string.
std::string JsonQuote(absl::string_view text);
// `text` with U+FFFD in place of each part that is not UTF-8.
std::string ToValidUtf8(absl::string_view text);

}  // namespace kvtier::replay
