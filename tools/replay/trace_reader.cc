#include <algorithm>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "common/errors.h"
#include "common/quantity.h"
#include "replay/document.h"
#include "replay/files.h"
#include "replay/mix.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {
namespace {

absl::StatusOr<Field> Require(const Document& line, const std::string& key) {
  ASSIGN_OR_RETURN(const std::optional<Field> field, line.Find(line.root(), key));
  if (!field) return line.Error(line.root(), absl::StrCat(key, " is missing"));
  return *field;
}

absl::StatusOr<int64_t> ReadLength(const Document& line, const std::string& key, int64_t low) {
  ASSIGN_OR_RETURN(const Field field, Require(line, key));
  return line.Whole(field, low, kMaxTokens);
}

// Ids are often hashes, signed or not.
absl::StatusOr<uint64_t> ReadBlockId(const Document& line, const nlohmann::json& value) {
  if (uint64_t id = 0; absl::SimpleAtoi(TextOf(value), &id)) return id;
  using Limits = std::numeric_limits<int64_t>;
  return line.Whole({"an id in hash_ids", &value, line.root().line}, Limits::min(), Limits::max());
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

    const absl::StatusOr<Document> line =
        Document::Parse(std::move(text), reader_.name(), reader_.line_number());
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
  absl::StatusOr<Request> ToRequest(const Document& line) const {
    Request request{.origin = absl::StrCat(reader_.name(), ":", reader_.line_number())};
    ASSIGN_OR_RETURN(request.prompt_tokens, ReadLength(line, "input_length", 1));
    if (!options_.prompts_only) {
      ASSIGN_OR_RETURN(request.output_tokens, ReadLength(line, "output_length", 0));
    }
    ASSIGN_OR_RETURN(const Field ids, Require(line, "hash_ids"));
    if (!ids.value->is_array()) return line.Error(ids, "hash_ids must be a list");
    const int64_t block = options_.block_tokens;
    const int64_t blocks = (request.prompt_tokens + block - 1) / block;
    if (ids.value->size() != blocks) {
      return line.Error(
          ids, absl::StrCat("hash_ids has ", ids.value->size(), " ids, but an input_length of ",
                            request.prompt_tokens, " needs ", blocks, ", one for each ", block,
                            " tokens (see --trace-block)"));
    }

    request.tokens.reserve(request.prompt_tokens + request.output_tokens);
    for (const nlohmann::json& value : *ids.value) {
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

}  // namespace kvtier::tools::replay
