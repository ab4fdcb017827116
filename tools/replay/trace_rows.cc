#include "replay/trace_rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/errors.h"
#include "replay/mix.h"
#include "text/document.h"

namespace kvtier::tools::replay {
namespace {

using internal::Document;
using internal::Field;
using internal::TextOf;

constexpr int64_t kBailianBlockTokens = 16;

int64_t BlocksFor(int64_t tokens, int64_t block) { return (tokens + block - 1) / block; }

absl::StatusOr<std::optional<int64_t>> ReadLength(const Document& line, const std::string& key,
                                                  int64_t low) {
  ASSIGN_OR_RETURN(const std::optional<Field> field, line.Find(line.root(), key));
  if (!field) return std::nullopt;
  return line.Whole(*field, low, kMaxTokens);
}

// Nothing unless it is a number: times have many spellings, and few traces need them.
std::optional<double> ReadTime(const Document& line, const std::string& key) {
  const auto member = line.root().value->find(key);
  double time = 0;
  if (member == line.root().value->end() || !absl::SimpleAtod(TextOf(*member), &time) ||
      !std::isfinite(time)) {
    return std::nullopt;
  }
  return time;
}

// Ids are often hashes, signed or not.
absl::StatusOr<uint64_t> ReadBlockId(const Document& line, const nlohmann::json& value) {
  if (uint64_t id = 0; absl::SimpleAtoi(TextOf(value), &id)) return id;
  using Limits = std::numeric_limits<int64_t>;
  return line.Whole({"an id in hash_ids", &value, line.root().line}, Limits::min(), Limits::max());
}

// AIPerf sends `extra` with the request, and engines share no pages between salts. 0 without one.
absl::StatusOr<uint64_t> ReadSalt(const Document& line) {
  ASSIGN_OR_RETURN(const std::optional<Field> extra, line.Find(line.root(), "extra"));
  if (!extra) return 0;
  ASSIGN_OR_RETURN(const std::optional<Field> salt, line.Find(*extra, "cache_salt"));
  uint64_t hash = 0;
  if (salt) {
    for (const char letter : TextOf(*salt->value)) hash = Mix(hash ^ letter);
  }
  return hash;
}

absl::Status NoLength(const Document& line) {
  for (const char* key : {"text_input", "messages", "payload"}) {
    if (!line.root().value->contains(key)) continue;
    return line.Error(line.root(),
                      absl::StrCat(key, " is text, whose reuse depends on a tokenizer; a row ",
                                   "needs input_length and hash_ids"));
  }
  return line.Error(line.root(), "input_length is missing");
}

// A row may lack hash_ids, unless it seems to tell its prefix in some other way.
absl::Status CheckNoOtherPrefix(const Document& line) {
  for (const auto& [key, value] : line.root().value->items()) {
    const std::string name = absl::AsciiStrToLower(key);
    if (!value.is_null() && (absl::StrContains(name, "hash") || absl::StrContains(name, "prefix") ||
                             absl::EndsWith(name, "ids") || absl::EndsWith(name, "chat_id"))) {
      return line.Error(line.root(), absl::StrCat("hash_ids is missing, and ",
                                                  internal::Quoted(key), " is not understood"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<TraceRow>> RowReader::Next() {
  std::string text;
  do {
    ASSIGN_OR_RETURN(const bool found, file_.lines().Next(text));
    if (!found && !has_rows_) return BadInput(file_.lines().name(), " holds no requests");
    if (!found) return std::nullopt;
    absl::StripAsciiWhitespace(&text);
  } while (text.empty() || text.starts_with("#") || text.starts_with("//"));
  if (text.starts_with("[")) {
    return BadInput(Place(file_.lines().line_number()),
                    ": a JSON array, but a trace has one object a ",
                    "line; jq -c '.[]' converts it");
  }
  const absl::StatusOr<Document> line =
      Document::Parse(std::move(text), file_.lines().name(), file_.lines().line_number());
  if (!line.ok()) return BadInput(line.status().message(), " (a trace has one object a line)");
  has_rows_ = true;
  return Parse(*line);
}

std::string RowReader::Place(int64_t line) const {
  return absl::StrCat(file_.lines().name(), ":", line);
}

void RowReader::Warn(int64_t line, const std::string& cause) {
  if (std::ranges::none_of(warnings_,
                           [&](const std::string& old) { return old.ends_with(cause); })) {
    warnings_.push_back(absl::StrCat(Place(line), ": ", cause));
  }
}

absl::StatusOr<TraceRow> RowReader::Parse(const Document& line) {
  TraceRow row{.line = file_.lines().line_number(),
               .timestamp = ReadTime(line, "timestamp"),
               .delay = ReadTime(line, "delay")};
  ASSIGN_OR_RETURN(const std::optional<int64_t> input, ReadLength(line, "input_length", 1));
  if (!input) return NoLength(line);
  row.input_length = *input;

  if (options_.sessions != SessionForm::kLabels) {
    ASSIGN_OR_RETURN(const std::optional<Field> session, line.Find(line.root(), "session_id"));
    if (session && session->value->is_structured()) {
      return line.Error(*session, "session_id must be a string or a number");
    }
    if (session) row.session = std::string(TextOf(*session->value));
  }
  // An answer is part of its session's next prompt.
  if (!options_.prompts_only || !row.session.empty()) {
    ASSIGN_OR_RETURN(const std::optional<int64_t> output, ReadLength(line, "output_length", 0));
    if (!output) Warn(row.line, "output_length is missing; such rows get no answer");
    row.output_length = output.value_or(0);
  }
  RETURN_IF_ERROR(ReadIds(line, row));
  return row;
}

absl::Status RowReader::ReadIds(const Document& line, TraceRow& row) {
  ASSIGN_OR_RETURN(const std::optional<int64_t> own_block, ReadLength(line, "block_size", 1));
  row.block_tokens = options_.block_tokens.value_or(own_block.value_or(kDefaultBlockTokens));
  ASSIGN_OR_RETURN(const std::optional<Field> ids, line.Find(line.root(), "hash_ids"));
  if (!ids) RETURN_IF_ERROR(CheckNoOtherPrefix(line));
  if (ids && !ids->value->is_array()) return line.Error(*ids, "hash_ids must be a list");
  const int64_t count = ids ? std::ssize(*ids->value) : 0;
  if (count == 0) {
    if (row.session.empty()) Warn(row.line, "hash_ids is missing; such rows share nothing");
    return absl::OkStatus();
  }
  if (!options_.block_tokens && !own_block && line.root().value->contains("chat_id") &&
      count > BlocksFor(row.input_length, row.block_tokens)) {
    row.block_tokens = kBailianBlockTokens;
  }

  const int64_t blocks = BlocksFor(row.input_length, row.block_tokens);
  if (count > blocks) {
    return line.Error(*ids, absl::StrCat("hash_ids has ", count, " ids, but an input_length of ",
                                         row.input_length, " needs ", blocks, ", one for each ",
                                         row.block_tokens, " tokens (see --trace-block)"));
  }
  if (count < row.input_length / row.block_tokens) {
    Warn(row.line,
         "hash_ids ends before the input's last whole block; the rest of such rows is "
         "unlike all others (see --trace-block)");
  }
  ASSIGN_OR_RETURN(const uint64_t salt, ReadSalt(line));
  row.ids.reserve(count);
  for (const nlohmann::json& value : *ids->value) {
    ASSIGN_OR_RETURN(const uint64_t id, ReadBlockId(line, value));
    row.ids.push_back(id ^ salt);
  }
  return absl::OkStatus();
}

}  // namespace kvtier::tools::replay
