#include "cache/random_user.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace kvtier::test {
namespace {

// While this is set, one in a few of this thread's device calls fails.
thread_local std::mt19937* fault_dice = nullptr;

void TellIds(const Request& request) {
  Must(request.sequence.Append(
      absl::MakeSpan(request.tokens).subspan(request.sequence.known_tokens())));
}

// Windows and states may refuse.
void TryToTruncate(const KvCache& cache, Request& request, int64_t length) {
  const absl::Status status = request.sequence.Truncate(length);
  const auto groups = cache.model().groups();
  const bool all_full =
      std::ranges::count(groups, GroupKind::kFull, &LayerGroup::kind) == std::ssize(groups);
  if (!all_full && absl::IsFailedPrecondition(status)) return;
  Must(status);
  request.tokens.resize(std::min<size_t>(request.tokens.size(), length));
}

}  // namespace

absl::Status SometimesFail(const CallInfo& /*call*/) {
  return fault_dice != nullptr && (*fault_dice)() % 40 == 0 ? InjectedError() : absl::OkStatus();
}

User::User(World& world, uint64_t seed, int64_t scratch_bytes)
    : world_(world),
      engine_(world.cache, scratch_bytes),
      random_(seed),
      dice_(seed),
      requests_(kRequests) {
  for (OwnedStream& stream : streams_) {
    stream = Must(world.cache.device_pool().device().CreateStream());
  }
}

void User::Act() {
  Request& request = requests_[Below(requests_.size())];
  const int choice = Below(100);
  if (request.tokens.empty()) {
    Begin(request);
  } else if (choice < 50) {
    RunBatch();
  } else if (choice < 62) {
    Faulty([&] { request = {}; });
  } else if (choice < 72) {
    TryToTruncate(world_.cache, request, 1 + Below(request.tokens.size()));
  } else if (choice < 82) {
    Faulty([&] { Accept(request.sequence.Suspend()); });
  } else if (choice < 92) {
    Fork(request);
  } else if (choice < 93) {
    // A held stream may keep it from ending, and a full host or a faulty store from succeeding.
    Faulty([&] { world_.cache.Flush(absl::Microseconds(Below(3) * 500)).IgnoreError(); });
  } else if (choice < 96) {
    pin_ = Below(2) == 0 ? Prefix() : Must(world_.cache.Pin(RandomText(6)));
  } else if (choice < 99) {
    Must(world_.cache.Clear(Below(3) == 0 ? Tier::kHost : Tier::kDevice));
  } else {
    const std::unique_lock lock(world_.weights_mutex);
    world_.weights ^= 1;
    Must(world_.cache.SetWeightsVersion(world_.weights == 0 ? "" : "other"));
  }
  const CacheStats stats = world_.cache.stats();
  log_.push_back(absl::StrCat(
      world_.cache.available_pages(), " ", Must(world_.cache.Lookup(RandomText(16))).tokens(), " ",
      stats.host.cached_pages, " ", stats.dropped_backups, " ",
      world_.cache.TakeEvents().events.size(), " ", absl::StrJoin(request.sequence.pages(), ",")));
  for (int group = 1; group < std::ssize(stats.groups); ++group) {
    log_.push_back(absl::StrJoin(request.sequence.pages(group), ","));
  }
}

Tokens User::RandomText(int size) {
  Tokens tokens(size);
  for (Token& token : tokens) token = Below(12) == 0 ? 1 : 0;
  return tokens;
}

void User::Faulty(absl::FunctionRef<void()> work) {
  fault_dice = &dice_;
  work();
  fault_dice = nullptr;
}

bool User::Accept(const absl::Status& status) {
  log_.push_back(status.ToString());
  if (status.code() == InjectedError().code()) {
    ++world_.injected_failures;
  } else if (!absl::IsResourceExhausted(status)) {
    Must(status);
  }
  return status.ok();
}

void User::Begin(Request& request) {
  const Tokens tokens = RandomText(1 + Below(14));
  const std::string salt = Below(4) == 0 ? "b" : "a";
  const std::shared_lock lock(world_.weights_mutex);
  engine_.set_weights(world_.weights);
  Prefix prefix;
  if (Below(3) == 0) {
    prefix = Must(world_.cache.Match(tokens, {.salt = salt}));
  } else {
    const Prefetch prefetch = Must(world_.cache.StartPrefetch(tokens, {.salt = salt}));
    // Never taken: it is dropped at any stage.
    aborted_ = Must(world_.cache.StartPrefetch(RandomText(12), {.salt = salt}));
    if (Below(4) == 0) (Below(2) == 0 ? prefetch : aborted_).Expedite();
    const absl::Duration waits[] = {absl::ZeroDuration(), absl::Microseconds(100),
                                    absl::InfiniteDuration()};
    prefix = Must(prefetch.Take(waits[Below(3)]));
  }
  if (Below(4) == 0) log_.push_back(absl::StrCat(Must(prefix.CatchUp())));
  if (Below(4) == 0) Must(prefix.Truncate(Below(14)));
  request = engine_.Begin(std::move(prefix), tokens, salt);
}

void User::Fork(Request& request) {
  TellIds(request);
  Faulty([&] {
    absl::StatusOr<Sequence> child = request.sequence.Fork();
    if (absl::IsFailedPrecondition(child.status())) return;  // suspended
    Request fork = {Must(std::move(child)), request.tokens, request.salt, request.kv};
    // Often one is preempted, and the other writes to what they shared.
    if (Below(3) == 0 && Accept(fork.sequence.Suspend())) {
      TryToTruncate(world_.cache, request,
                    std::max<int64_t>(1, request.sequence.computed_tokens() - 1));
      request.Append({2});
    }
    requests_[Below(requests_.size())] = std::move(fork);
  });
}

void User::RunBatch() {
  std::vector<Row> batch;
  for (Request& request : requests_) {
    if (request.tokens.empty() || Below(2) == 0) continue;
    const int64_t computed = request.sequence.computed_tokens();
    if (std::ssize(request.tokens) == computed) request.tokens = request.tokens + RandomText(3);
    if (Below(4) != 0) TellIds(request);
    const int64_t left = std::ssize(request.tokens) - computed;
    const int64_t choices[] = {left, request.sequence.next_step_tokens(), Below(left + 1),
                               Below(left + 1)};
    batch.push_back({&request, choices[Below(4)]});
  }
  const Stream on = streams_[Below(2)];
  absl::StatusOr<Step> step;
  Faulty([&] { step = engine_.Prepare(batch, on); });
  if (!Accept(step.status())) return;
  {
    const std::shared_lock lock(world_.weights_mutex);
    engine_.set_weights(world_.weights);
  }
  const bool abandon = Below(10) == 0;
  if (!abandon || Below(2) == 0) engine_.Forward(*step, batch, on);
  if (!batch.empty() && Below(10) == 0) *batch.front().request = {};
  Faulty([&] {
    if (!abandon && !Accept(step->Commit(on))) Accept(step->Commit(on));
    *step = {};
  });
}

}  // namespace kvtier::test
