#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "replay/mix.h"

namespace kvtier::tools::replay {

// The most tokens in a prompt, and in an answer.
inline constexpr int64_t kMaxTokens = 1 << 24;
inline constexpr int64_t kDefaultBlockTokens = 512;

// What the rows of a trace that share a session_id are.
enum class SessionForm {
  kTurns,   // each holds only its new tokens, and follows the earlier inputs and answers
  kLabels,  // whole prompts
};

struct Request {
  // The prompt, then the generated tokens that get KV. The last generated token is never fed
  // back, so it is not among them.
  std::vector<int32_t> tokens;
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  // For messages, such as "trace.jsonl:12".
  std::string origin;
  // Numbered from 0 as they begin, if the workload knows.
  std::optional<int64_t> conversation;
  // Its prompt holds the answer to its conversation's previous request, which must end first.
  bool awaits_answer = false;

  absl::Span<const int32_t> prompt() const { return absl::MakeSpan(tokens).first(prompt_tokens); }
};

struct WorkloadOptions {
  // A file, "-" for standard input, or empty for generated chats.
  std::string trace;
  // The tokens that one of a trace's hash ids stands for.
  std::optional<int64_t> block_tokens;
  // Unset to tell from the trace.
  std::optional<SessionForm> sessions;
  std::optional<int64_t> limit;
  bool prompts_only = false;
};

// How a workload was read.
struct WorkloadNotes {
  // Unset if no session_id was looked at.
  std::optional<SessionForm> sessions{};
  std::vector<std::string> warnings{};
};

// Requests in the order of their arrival, made one at a time.
class Workload {
 public:
  virtual ~Workload() = default;

  // Nothing at the end.
  virtual absl::StatusOr<std::optional<Request>> Next() = 0;
  // The mean length of the first prompts. Call it before Next.
  virtual absl::StatusOr<int64_t> TypicalTokens() = 0;
  // From 0 to 1, or negative if unknown.
  virtual double fraction_done() const = 0;
  virtual std::string name() const = 0;
  // So far.
  virtual WorkloadNotes notes() const { return {}; }
};

// The longest that a generated chat gets.
inline constexpr int64_t kChatTokens = 2048;

absl::StatusOr<std::unique_ptr<Workload>> OpenTrace(const WorkloadOptions& options);
// The same multi-turn chats on every run, scaled down if `max_tokens` is below kChatTokens.
std::unique_ptr<Workload> GenerateChats(const WorkloadOptions& options, int64_t max_tokens);

inline absl::StatusOr<std::unique_ptr<Workload>> OpenWorkload(const WorkloadOptions& options,
                                                              int64_t max_chat_tokens) {
  if (options.trace.empty()) return GenerateChats(options, max_chat_tokens);
  return OpenTrace(options);
}

// Appends `count` tokens of the endless text that `seed` names.
inline void AppendText(uint64_t seed, int64_t count, std::vector<int32_t>& tokens) {
  const uint64_t start = Mix(seed);
  for (int64_t i = 0; i < count; ++i) tokens.push_back(static_cast<int32_t>(Mix(start + i) >> 33));
}

}  // namespace kvtier::tools::replay
