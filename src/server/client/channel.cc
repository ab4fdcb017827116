#include "server/client/channel.h"

#include <pthread.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr absl::Duration kShortestPause = absl::Milliseconds(5);
constexpr absl::Duration kLongestPause = absl::Milliseconds(250);
// After a refusal, which may have cost the start of a process.
constexpr absl::Duration kLongestPauseIfRefused = absl::Seconds(5);

}  // namespace

absl::Status ServerChannel::Start() {
  KVTIER_ASSIGN_OR_RETURN(Joiner::Joined joined, joiner_.JoinFirst());
  const MutexLock lock(mutex_);
  joined_ = std::move(joined);
  try {
    thread_ = std::thread(&ServerChannel::Watch, this);
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
  return absl::OkStatus();
}

ServerChannel::~ServerChannel() {
  {
    const MutexLock lock(mutex_);
    closing_ = true;
  }
  bell_.Ring();
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const Membership> ServerChannel::membership() const {
  mutex_.AssertHeld();
  return joined_ ? joined_->membership : nullptr;
}

bool ServerChannel::responsive() const {
  mutex_.AssertHeld();
  return joined_ && !joined_->link.broken() && !joined_->link.behind();
}

std::optional<WireReply> ServerChannel::Call(const WireRequest& request, absl::Time deadline) {
  mutex_.AssertHeld();
  if (!responsive()) return std::nullopt;
  std::optional<WireReply> reply = joined_->link.Call(request, deadline);
  if (!reply) bell_.Ring();
  return reply;
}

std::optional<WireReply> ServerChannel::Deliver(WireRequest request, absl::Time deadline) {
  mutex_.AssertHeld();
  if (responsive()) return Call(request, deadline);
  if (joined_) return joined_->link.Deliver(std::move(request), deadline);
  undelivered_.push_back(std::move(request));
  return std::nullopt;
}

Descriptor ServerChannel::TakeDescriptor() {
  mutex_.AssertHeld();
  return joined_->link.TakeDescriptor();
}

int64_t ServerChannel::TakeLostEvents() {
  mutex_.AssertHeld();
  return std::exchange(lost_events_, 0);
}

void ServerChannel::Watch() {
  pthread_setname_np(pthread_self(), "kvtier-client");
  const MutexLock lock(mutex_);
  while (!closing_) joined_ ? WatchServer() : FindServer();
}

void ServerChannel::WatchServer() {
  const auto say = [&](LogLevel level, const char* what) {
    const std::string message = absl::StrCat("the server on ", joiner_.socket(), what);
    mutex_.AssertHeld();
    Unlocked(mutex_, [&] { Log(level, message); });
  };
  Link& link = joined_->link;
  for (bool was_behind = false; !closing_ && !link.broken();) {
    if (std::exchange(was_behind, link.behind()) != link.behind()) {
      was_behind ? say(LogLevel::kWarning, " does not answer; look-ups are misses until it does")
                 : say(LogLevel::kInfo, " answers again");
      continue;
    }
    pollfd waits[] = {link.wait(), bell_.wait()};
    Unlocked(mutex_, [&] { return Poll(waits, absl::InfiniteFuture()); });
    bell_.Silence();
    lost_events_ += link.CatchUp();
  }
  if (closing_) return;
  say(LogLevel::kWarning, " has gone; look-ups are misses until another is there");
  undelivered_ = link.TakeBacklog();
  former_ = joined_->membership;
  joined_.reset();
  ++lost_events_;
  on_change_(Change::kLost);
}

void ServerChannel::FindServer() {
  std::string last_refusal;
  for (absl::Duration pause = kShortestPause; !closing_; pause *= 2) {
    bell_.Silence();
    absl::StatusOr<Joiner::Joined> joined = Unlocked(mutex_, [&] {
      absl::StatusOr<Joiner::Joined> tried = joiner_.JoinAgain();
      const absl::Status& status = tried.status();
      if (status.ok()) {
        Log(LogLevel::kInfo, absl::StrCat("attached to the server on ", joiner_.socket()));
        return tried;
      }
      const bool refused = !absl::IsUnavailable(status) && !absl::IsAlreadyExists(status);
      if (refused && std::exchange(last_refusal, std::string(status.message())) != last_refusal) {
        Log(LogLevel::kWarning, absl::StrCat("cannot attach again: ", last_refusal));
      }
      pause = std::min(pause, refused ? kLongestPauseIfRefused : kLongestPause);
      bell_.Await(absl::Now() + pause);
      return tried;
    });
    if (!joined.ok()) continue;
    joined_ = *std::move(joined);
    const bool is_same =
        std::exchange(former_, nullptr)->first_id() == joined_->membership->first_id();
    for (WireRequest& request : std::exchange(undelivered_, {})) {
      if (is_same) joined_->link.Deliver(std::move(request), absl::InfinitePast());
    }
    on_change_(is_same ? Change::kSamePool : Change::kNewPool);
    return;
  }
}

}  // namespace kvtier::internal
