#pragma once

#include <nlohmann/json.hpp>

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvtier::internal {

// A value of a Document, with the name and the line that a message gives it.
struct Field {
  std::string name;
  const nlohmann::json* value = nullptr;
  int64_t line = 0;
};

// The spelling of a number, a string or a boolean, which are read alike. Empty for anything else.
absl::string_view TextOf(const nlohmann::json& value);

// The start of `text`, in quotes, for a message.
std::string Quoted(absl::string_view text);

// A JSON object from a file. Every error starts with the file's name and a line.
class Document {
 public:
  // `text` starts on `first_line`. Comments are allowed, and so are NaN and Infinity
  // as Python writes them.
  static absl::StatusOr<Document> Parse(std::string text, std::string file, int64_t first_line);

  Document(Document&&) = default;

  Field root() const { return {"", &root_, root_line_}; }

  // The member `key` of `object`, unless it is absent or null. Two that differ are an error.
  absl::StatusOr<std::optional<Field>> Find(const Field& object, const std::string& key) const;
  // `field` as a whole number from `low` to `high`.
  absl::StatusOr<int64_t> Whole(const Field& field, int64_t low, int64_t high) const;
  absl::Status Error(const Field& field, absl::string_view cause) const;

 private:
  class Reader;
  struct Mention {
    const nlohmann::json* value;
    int64_t line;
  };

  explicit Document(std::string file) : file_(std::move(file)) {}

  std::string file_;
  nlohmann::json root_;  // with every scalar as a string, since 1.000 and 1.0 are not read alike
  int64_t root_line_ = 0;
  // For each member of an object, each time that its key appears, in order. The first value is in
  // the object, and the others are in `repeats_`.
  std::multimap<const nlohmann::json*, Mention> mentions_;
  std::deque<nlohmann::json> repeats_;
};

}  // namespace kvtier::internal
