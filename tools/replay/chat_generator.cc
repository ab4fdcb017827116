#include <algorithm>

#include "absl/strings/str_cat.h"
#include "replay/mix.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {
namespace {

constexpr int64_t kDefaultRequests = 1000;
constexpr int kUsers = 96;
constexpr int kSystemPrompts = 4;

// Each user's prompt is a shared system prompt, the chat so far and a new message. Some users
// write often and others seldom, and a chat ends by chance or when it is full.
class ChatGenerator : public Workload {
 public:
  ChatGenerator(const WorkloadOptions& options, int64_t max_tokens)
      : limit_(options.limit.value_or(kDefaultRequests)),
        prompts_only_(options.prompts_only),
        max_tokens_(std::min(max_tokens, kChatTokens)),
        chats_(kUsers) {}

  absl::StatusOr<std::optional<Request>> Next() override {
    if (requests_ == limit_) return std::nullopt;
    ++requests_;
    const int64_t user = Below(kUsers);
    auto& [chat, conversation] = chats_[std::min(user, Below(kUsers))];
    const int64_t message = 1 + Below(max_tokens_ / 8);
    const int64_t answer = 1 + Below(max_tokens_ / 32);
    if (chat.empty() || chat.size() + message + answer > max_tokens_ || Below(12) == 0) {
      chat.clear();
      conversation = conversations_++;
      AppendText(Below(kSystemPrompts), max_tokens_ / 8, chat);
    }
    AppendText(Random(), message, chat);

    Request request{.prompt_tokens = std::ssize(chat),
                    .output_tokens = prompts_only_ ? 0 : answer,
                    .origin = absl::StrCat("generated request ", requests_),
                    .conversation = conversation};
    AppendText(Random(), answer, chat);
    request.tokens.assign(chat.begin(), chat.end() - (prompts_only_ ? answer : 1));
    return request;
  }

  absl::StatusOr<int64_t> TypicalTokens() override { return (max_tokens_ + 1) / 2; }
  double fraction_done() const override { return static_cast<double>(requests_) / limit_; }
  std::string name() const override { return "generated chats"; }

 private:
  struct Chat {
    std::vector<int32_t> tokens;
    int64_t conversation = 0;
  };

  // The standard distributions differ between C++ libraries.
  uint64_t Random() { return Mix(++draws_); }
  int64_t Below(int64_t bound) { return Random() % std::max<int64_t>(bound, 1); }

  int64_t limit_;
  bool prompts_only_;
  int64_t max_tokens_;
  std::vector<Chat> chats_;
  int64_t conversations_ = 0;
  int64_t requests_ = 0;
  uint64_t draws_ = 0;
};

}  // namespace

std::unique_ptr<Workload> GenerateChats(const WorkloadOptions& options, int64_t max_tokens) {
  return std::make_unique<ChatGenerator>(options, max_tokens);
}

}  // namespace kvtier::tools::replay
