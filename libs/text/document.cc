#include "text/document.h"

#include <algorithm>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "text/whole_number.h"

namespace kvtier::internal {
namespace {

using Json = nlohmann::json;

constexpr int kMaxDepth = 64;
constexpr int64_t kMaxValues = 1 << 21;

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

}  // namespace

// Fills a document, and stops at the first limit that the text passes. The library's own parse()
// has no limits, and drops lines, spellings and repeated keys.
class Document::Reader : public Json::json_sax_t {
 public:
  Reader(Document& document, std::string text, int64_t first_line)
      : document_(document), input_(std::move(text)), line_(first_line) {}

  absl::Status Read() {
    Json::sax_parse(input_, this, Json::input_format_t::json, /*strict=*/true,
                    /*ignore_comments=*/true);
    return status_;
  }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return Add(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) override { return Add(absl::StrCat(value)); }
  bool number_float(double, const std::string& text) override { return Add(text); }
  bool string(std::string& text) override { return Add(text); }
  bool binary(binary_t&) override { return false; }
  bool start_object(size_t) override { return Add(Json::object()); }
  bool start_array(size_t) override { return Add(Json::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool key(std::string& key) override {
    key_ = key;
    return true;
  }
  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    // The library's own line numbers start at the text, and its echo of the input has no bound.
    absl::string_view cause = error.what();
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 120));
    return Fail(absl::StrCat("not valid JSON: ", cause));
  }

 private:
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

  bool Fail(absl::string_view cause) {
    status_ = document_.Error({.line = Line()}, cause);
    return false;
  }

  // Where the next value goes.
  Json& Place() {
    if (open_.empty()) {
      document_.root_line_ = Line();
      return document_.root_;
    }
    if (open_.back()->is_array()) return open_.back()->emplace_back();
    const auto [member, is_first] = open_.back()->emplace(key_, nullptr);
    Json& place = is_first ? *member : document_.repeats_.emplace_back();
    document_.mentions_.emplace(&*member, Mention{&place, Line()});
    return place;
  }

  bool Add(Json value) {
    if (++values_ > kMaxValues) {
      return Fail(absl::StrCat("more values than the limit of ", kMaxValues));
    }
    Json& placed = Place() = std::move(value);
    if (placed.is_structured()) open_.push_back(&placed);
    return open_.size() <= kMaxDepth ||
           Fail(absl::StrCat("nested deeper than the limit of ", kMaxDepth));
  }

  Document& document_;
  std::istringstream input_;
  int64_t line_;
  size_t counted_ = 0;
  int64_t values_ = 0;
  std::vector<Json*> open_;
  std::string key_;
  absl::Status status_;
};

absl::string_view TextOf(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>() : absl::string_view();
}

std::string Quoted(absl::string_view text) {
  constexpr size_t kLength = 40;
  return absl::StrCat("\"", absl::CHexEscape(text.substr(0, kLength)),
                      text.size() > kLength ? "...\"" : "\"");
}

absl::StatusOr<Document> Document::Parse(std::string text, std::string file, int64_t first_line) {
  Document document(std::move(file));
  absl::Status status = Reader(document, QuoteNonFinite(std::move(text)), first_line).Read();
  if (!status.ok()) return status;
  if (!document.root_.is_object()) {
    return document.Error(document.root(), "expected a JSON object, in braces");
  }
  return document;
}

absl::StatusOr<std::optional<Field>> Document::Find(const Field& object,
                                                    const std::string& key) const {
  const auto member = object.value->find(key);
  if (member == object.value->end()) return std::nullopt;
  Field field{key, &*member};
  for (auto [at, end] = mentions_.equal_range(field.value); at != end; ++at) {
    field.line = at->second.line;
    if (*at->second.value != *member) {
      return Error(field, absl::StrCat(key, " appears twice, with different values"));
    }
  }
  if (member->is_null()) return std::nullopt;
  return field;
}

absl::StatusOr<int64_t> Document::Whole(const Field& field, int64_t low, int64_t high) const {
  const absl::string_view text = TextOf(*field.value);
  const std::optional<int64_t> whole = ParseWhole(text);
  if (whole && *whole >= low && *whole <= high) return *whole;
  return Error(
      field,
      absl::StrCat(field.name, " is ", field.value->is_string() ? Quoted(text) : "not a number",
                   "; it must be a whole number from ", low, " to ", high, ", with no separators"));
}

absl::Status Document::Error(const Field& field, absl::string_view cause) const {
  return absl::InvalidArgumentError(absl::StrCat(file_, ":", field.line, ": ", cause));
}

}  // namespace kvtier::internal
