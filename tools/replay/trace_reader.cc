#include <algorithm>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "replay/errors.h"
#include "replay/files.h"
#include "replay/json.h"
#include "replay/mix.h"
#include "replay/quantity.h"
#include "replay/workload.h"

namespace kvtier::replay {
namespace {

absl::StatusOr<const Json*> Require(const JsonDocument& line, absl::string_view key) {
  ASSIGN_OR_RETURN(const Json* value, line.Find(line.root(), key));
  if (value == nullptr) return line.Error(line.root(), absl::StrCat(key, " is missing"));
  return value;
}

absl::StatusOr<int64_t> ReadLength(const JsonDocument& line, absl::string_view key, int64_t low) {
  ASSIGN_OR_RETURN(const Json* value, Require(line, key));
  return line.Whole(*value, key, low, kMaxTokens);
}

// Ids are often hashes, signed or not.
absl::StatusOr<uint64_t> ReadBlockId(const JsonDocument& line, const Json& value) {
  if (uint64_t id = 0; absl::SimpleAtoi(value.text, &id)) return id;
  using Limits = std::numeric_limits<int64_t>;
  return line.Whole(value, "an id in hash_ids", Limits::min(), Limits::max());
}

class TraceReader : public Workload {
 public:
  TraceReader(LineReader reader, WorkloadOptions options)
      : reader_(std::move(reader)), options_(std::move(options)) {}

  absl::StatusOr<std::optional<Request>> Next() override {
    if (requests_ == options_.limit) return std::nullopt;
    std::string text;
    do {
      ASSIGN_OR_RETURN(const bool found, reader_.Next(text));
      if (!found && requests_ == 0) return BadInput(reader_.name(), " holds no requests");
      if (!found) return std::nullopt;
      absl::StripAsciiWhitespace(&text);
    } while (text.empty() || text.starts_with("#") || text.starts_with("//"));
    if (text.starts_with("[")) {
      return BadInput(reader_.name(), ":", reader_.line_number(), ": a JSON array, but a trace ",
                      "has one object a line; jq -c '.[]' converts it");
    }

    const absl::StatusOr<JsonDocument> line =
        JsonDocument::Parse(std::move(text), reader_.name(), reader_.line_number());
    if (!line.ok()) return BadInput(line.status().message(), " (a trace has one object a line)");
    ++requests_;
    return ToRequest(*line);
  }

  double fraction_done() const override {
    const double of_limit = options_.limit ? static_cast<double>(requests_) / *options_.limit : -1;
    return std::max(of_limit, reader_.fraction_read());
  }

  std::string name() const override { return BaseName(reader_.name()); }

 private:
  absl::StatusOr<Request> ToRequest(const JsonDocument& line) const {
    Request request{.origin = absl::StrCat(reader_.name(), ":", reader_.line_number())};
    ASSIGN_OR_RETURN(request.prompt_tokens, ReadLength(line, "input_length", 1));
    if (!options_.prompts_only) {
      ASSIGN_OR_RETURN(request.output_tokens, ReadLength(line, "output_length", 0));
    }
    ASSIGN_OR_RETURN(const Json* ids, Require(line, "hash_ids"));
    if (ids->kind != Json::Kind::kArray) return line.Error(*ids, "hash_ids must be a list");
    const int64_t block = options_.block_tokens;
    const int64_t blocks = (request.prompt_tokens + block - 1) / block;
    if (ids->children.size() != blocks) {
      return line.Error(
          *ids, absl::StrCat("hash_ids has ", ids->children.size(), " ids, but an input_length of ",
                             request.prompt_tokens, " needs ", blocks, ", one for each ", block,
                             " tokens (see --trace-block)"));
    }

    request.tokens.reserve(request.prompt_tokens + request.output_tokens);
    for (const Json& value : ids->children) {
      ASSIGN_OR_RETURN(const uint64_t id, ReadBlockId(line, value));
      AppendText(id, std::min<int64_t>(block, request.prompt_tokens - request.tokens.size()),
                 request.tokens);
    }
    // A trace does not say which later prompts repeat an answer, so each is unlike all others.
    AppendText(Mix(~requests_), request.output_tokens - 1, request.tokens);
    return request;
  }

  LineReader reader_;
  WorkloadOptions options_;
  int64_t requests_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> OpenTrace(const WorkloadOptions& options) {
  ASSIGN_OR_RETURN(LineReader reader, LineReader::Open(options.trace));
  return std::make_unique<TraceReader>(std::move(reader), options);
}

}  // namespace kvtier::replay
