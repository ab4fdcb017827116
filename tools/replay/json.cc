#include "replay/json.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "replay/errors.h"
#include "replay/quantity.h"

namespace kvtier::replay {
namespace {

// Turns Python's bare NaN and Infinity into strings, which a key that we ignore may hold.
std::string QuoteNonFinite(std::string text) {
  if (!absl::StrContains(text, "NaN") && !absl::StrContains(text, "Infinity")) return text;
  std::string result;
  bool in_string = false;
  for (size_t at = 0; at < text.size();) {
    const absl::string_view rest = absl::string_view(text).substr(at);
    size_t word = 0;
    for (const absl::string_view name : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && absl::StartsWith(rest, name)) word = name.size();
    }
    const absl::string_view piece = rest.substr(0, word > 0 ? word : rest[0] == '\\' ? 2 : 1);
    const absl::string_view quote = word > 0 ? "\"" : "";
    absl::StrAppend(&result, quote, piece, quote);
    in_string ^= piece == "\"";
    at += piece.size();
  }
  return result;
}

// Builds the tree, and stops at the first limit that the text passes.
class TreeBuilder : public nlohmann::json::json_sax_t {
 public:
  TreeBuilder(std::string text, int64_t first_line) : input_(std::move(text)), line_(first_line) {}

  bool Build() {
    return nlohmann::json::sax_parse(input_, this, nlohmann::json::input_format_t::json,
                                     /*strict=*/true, /*ignore_comments=*/true);
  }
  Json& root() { return root_; }
  const std::string& error() const { return error_; }

  // The line that the parser has reached.
  int64_t Line() {
    const auto read =
        static_cast<size_t>(input_.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in));
    // The parser has looked one character past a number.
    for (const auto text = input_.view(); counted_ + 1 < read; ++counted_) {
      line_ += text[counted_] == '\n';
    }
    return line_;
  }

  bool null() override { return Add(Json::Kind::kNull); }
  bool boolean(bool value) override { return AddScalar(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return AddScalar(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) override { return AddScalar(absl::StrCat(value)); }
  bool number_float(double, const std::string& text) override { return AddScalar(text); }
  bool string(std::string& text) override { return AddScalar(text); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return Add(Json::Kind::kObject); }
  bool start_array(size_t) override { return Add(Json::Kind::kArray); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool key(std::string& key) override {
    key_ = key;
    return true;
  }
  bool parse_error(size_t, const std::string&, const nlohmann::json::exception& error) override {
    // The library's own line numbers start at the text, and its echo of the input has no bound.
    absl::string_view cause = error.what();
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 120));
    return Fail(absl::StrCat("not valid JSON: ", cause));
  }

 private:
  bool Fail(std::string cause) {
    error_ = std::move(cause);
    return false;
  }

  bool AddScalar(std::string text) { return Add(Json::Kind::kScalar, std::move(text)); }

  bool Add(Json::Kind kind, std::string text = "") {
    if (++values_ > JsonDocument::kMaxValues) {
      return Fail(absl::StrCat("more values than the limit of ", JsonDocument::kMaxValues));
    }
    Json& value = open_.empty() ? root_ : open_.back()->children.emplace_back();
    value = {kind, Line(), std::exchange(key_, ""), std::move(text)};
    if (kind != Json::Kind::kArray && kind != Json::Kind::kObject) return true;
    open_.push_back(&value);
    return open_.size() <= JsonDocument::kMaxDepth ||
           Fail(absl::StrCat("nested deeper than the limit of ", JsonDocument::kMaxDepth));
  }

  std::istringstream input_;
  int64_t line_;
  size_t counted_ = 0;
  int64_t values_ = 0;
  Json root_;
  std::vector<Json*> open_;
  std::string key_;
  std::string error_;
};

bool SameValue(const Json& a, const Json& b) {
  return a.kind == b.kind && a.key == b.key && a.text == b.text &&
         std::ranges::equal(a.children, b.children, SameValue);
}

}  // namespace

absl::StatusOr<JsonDocument> JsonDocument::Parse(std::string text, std::string file,
                                                 int64_t first_line) {
  TreeBuilder builder(QuoteNonFinite(std::move(text)), first_line);
  if (!builder.Build()) return BadInput(file, ":", builder.Line(), ": ", builder.error());
  JsonDocument document;
  document.file_ = std::move(file);
  document.root_ = std::move(builder.root());
  if (document.root_.kind != Json::Kind::kObject) {
    return document.Error(document.root_, "expected a JSON object, in braces");
  }
  return document;
}

absl::StatusOr<const Json*> JsonDocument::Find(const Json& object, absl::string_view key) const {
  const Json* found = nullptr;
  for (const Json& member : object.children) {
    if (member.key != key) continue;
    if (found != nullptr && !SameValue(*found, member)) {
      return Error(member, absl::StrCat(key, " appears twice, with different values"));
    }
    found = &member;
  }
  return found != nullptr && found->kind == Json::Kind::kNull ? nullptr : found;
}

absl::StatusOr<int64_t> JsonDocument::Whole(const Json& value, absl::string_view name, int64_t low,
                                            int64_t high) const {
  const std::optional<int64_t> whole = ParseWhole(value.text);
  if (whole && *whole >= low && *whole <= high) return *whole;
  return Error(
      value,
      absl::StrCat(name, " is ",
                   value.kind == Json::Kind::kScalar ? Excerpt(value.text) : "not a number",
                   "; it must be a whole number from ", low, " to ", high, ", with no separators"));
}

absl::Status JsonDocument::Error(const Json& value, absl::string_view cause) const {
  return BadInput(file_, ":", value.line, ": ", cause);
}

JsonWriter& JsonWriter::String(absl::string_view key, absl::string_view value) {
  return Raw(key, JsonQuote(value));
}

JsonWriter& JsonWriter::Whole(absl::string_view key, int64_t value) {
  return Raw(key, absl::StrCat(value));
}

JsonWriter& JsonWriter::Real(absl::string_view key, std::optional<double> value) {
  return Raw(key, value && std::isfinite(*value) ? absl::StrFormat("%.12g", *value) : "null");
}

JsonWriter& JsonWriter::Raw(absl::string_view key, absl::string_view json) {
  absl::StrAppend(&members_, members_.empty() ? "" : ", ", JsonQuote(key), ": ", json);
  return *this;
}

std::string JsonQuote(absl::string_view text) {
  return nlohmann::json(std::string(text.data(), text.size()))
      .dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

std::string ToValidUtf8(absl::string_view text) {
  TreeBuilder builder(JsonQuote(text), 1);
  builder.Build();
  return builder.root().text;
}

}  // namespace kvtier::replay
