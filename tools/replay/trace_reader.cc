#include <algorithm>
#include <deque>

#include "absl/container/flat_hash_map.h"
#include "common/errors.h"
#include "replay/files.h"
#include "replay/mix.h"
#include "replay/sessions.h"
#include "replay/trace_rows.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {
namespace {

// TypicalTokens looks at this many rows.
constexpr size_t kSampleRows = 1000;

// Turns a trace's rows into requests.
class TraceReader : public Workload {
 public:
  TraceReader(TraceFile file, const WorkloadOptions& options)
      : reader_(std::move(file), options), options_(options) {}

  absl::StatusOr<std::optional<Request>> Next() override {
    if (requests_ == options_.limit) return std::nullopt;
    RETURN_IF_ERROR(ReadAhead(1));
    if (ahead_.empty()) return std::nullopt;
    const TraceRow row = std::move(ahead_.front());
    ahead_.pop_front();
    ++requests_;
    if (row.timestamp && row.timestamp < std::exchange(last_timestamp_, row.timestamp)) {
      reader_.Warn(row.line, "timestamp goes back; requests are played in the file's order");
    }
    return ToRequest(row);
  }

  absl::StatusOr<int64_t> TypicalTokens() override {
    const size_t wanted = std::min<int64_t>(kSampleRows, options_.limit.value_or(kSampleRows));
    RETURN_IF_ERROR(ReadAhead(wanted));
    const int64_t count = std::min(wanted, ahead_.size());
    absl::flat_hash_map<std::string, int64_t> so_far;
    int64_t total = 0;
    for (int64_t i = 0; i < count; ++i) {
      const TraceRow& row = ahead_[i];
      total += row.input_length;
      if (!IsTurn(row)) continue;
      total += so_far[row.session];
      so_far[row.session] += row.input_length + row.output_length;
    }
    return std::min(total / count, kMaxTokens);
  }

  double fraction_done() const override {
    const double of_limit = options_.limit ? static_cast<double>(requests_) / *options_.limit : -1;
    const double played = requests_ / std::max<double>(requests_ + ahead_.size(), 1);
    const double read = reader_.file().fraction_read();
    return std::max(of_limit, read < 0 ? read : read * played);
  }

  std::string name() const override { return BaseName(reader_.file().lines().name()); }

  WorkloadNotes notes() const override { return {form_, reader_.warnings()}; }

 private:
  // A run of tokens, for AppendText.
  struct Text {
    uint64_t seed;
    int64_t count;
  };
  struct Conversation {
    int64_t number = 0;
    std::vector<Text> history{};
  };

  bool IsTurn(const TraceRow& row) const {
    return form_ == SessionForm::kTurns && !row.session.empty();
  }

  // False at the end of the file.
  absl::StatusOr<bool> ReadRow() {
    ASSIGN_OR_RETURN(std::optional<TraceRow> row, reader_.Next());
    if (!row) return false;
    if (!options_.sessions) RETURN_IF_ERROR(clues_.Add(*row, reader_));
    ahead_.push_back(*std::move(row));
    return true;
  }

  // Until `rows` are waiting, and it is known what their sessions are.
  absl::Status ReadAhead(size_t rows) {
    for (bool more = true; more && ahead_.size() < rows;) {
      ASSIGN_OR_RETURN(more, ReadRow());
      if (!more || form_ || ahead_.back().session.empty()) continue;
      while (more && !clues_.shows_labels()) {
        ASSIGN_OR_RETURN(more, ReadRow());
      }
      form_ = clues_.shows_labels() ? SessionForm::kLabels : SessionForm::kTurns;
      if (form_ == SessionForm::kTurns) InterleaveTurns(ahead_);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Request> ToRequest(const TraceRow& row) {
    Request request{.origin = reader_.Place(row.line)};
    Conversation alone;
    Conversation& conversation = IsTurn(row) ? conversations_[row.session] : alone;
    std::vector<Text>& texts = conversation.history;
    if (form_ == SessionForm::kTurns) {
      if (texts.empty()) conversation.number = conversations_begun_++;
      request.conversation = conversation.number;
      request.awaits_answer = !texts.empty();
    }

    int64_t left = row.input_length;
    for (const uint64_t id : row.ids) {
      texts.push_back({id, std::min(left, row.block_tokens)});
      left -= texts.back().count;
    }
    // What has no id, and the answer, are unlike all other text.
    if (left > 0) texts.push_back({Mix(Mix(~requests_)), left});
    for (const Text& text : texts) request.prompt_tokens += text.count;
    if (request.prompt_tokens > kMaxTokens) {
      return BadInput(request.origin, ": the turns of this session_id add up to more tokens than ",
                      "the limit of ", kMaxTokens);
    }
    request.output_tokens = options_.prompts_only ? 0 : row.output_length;
    request.tokens.reserve(request.prompt_tokens + request.output_tokens);
    for (const Text& text : texts) AppendText(text.seed, text.count, request.tokens);
    texts.push_back({Mix(~requests_), row.output_length});
    AppendText(texts.back().seed, request.output_tokens - 1, request.tokens);
    return request;
  }

  RowReader reader_;
  WorkloadOptions options_;
  SessionClues clues_;
  // Unset until a row has a session_id.
  std::optional<SessionForm> form_;
  std::deque<TraceRow> ahead_;
  absl::flat_hash_map<std::string, Conversation> conversations_;
  int64_t conversations_begun_ = 0;
  std::optional<double> last_timestamp_;
  int64_t requests_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workload>> OpenTrace(const WorkloadOptions& options) {
  ASSIGN_OR_RETURN(TraceFile file, TraceFile::Open(options.trace));
  return std::make_unique<TraceReader>(std::move(file), options);
}

}  // namespace kvtier::tools::replay
