#include "cache/request_fetch.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace kvtier::internal {
namespace {

using Part = RequestFetch::Part;

bool IsFinished(const Part& part) { return part.fetch->finished(); }
bool IsRunning(const Part& part) { return part.fetch->running(); }

}  // namespace

RequestFetch::RequestFetch(CacheState& cache, const Request& request)
    : cache_(cache), generation_(request.generation()) {
  if (!cache.has_store()) return;
  const auto keys = request.keys().first(request.matchable_pages());
  if (cache.groups().size() == 1 && !cache.has_tails()) {
    GroupTiers& group = *cache.groups().front();
    round_.push_back({&group, group.host_tier().fetcher().Begin(keys, generation_,
                                                                group.device().CountRun(keys))});
    return;
  }
  goal_ = cache.Lookup(keys).first;
  if (goal_ == std::ssize(keys)) return;
  keys_.assign(keys.begin(), keys.end());
  for (const auto& group : cache.groups()) {
    const int64_t needless =
        group->is_full() ? group->device().CountRun(keys) : group->FirstPageOfHit(goal_);
    surveys_.push_back(Begin(*group, keys, needless, /*is_survey=*/true));
  }
  Update();
}

Part RequestFetch::Begin(GroupTiers& group, absl::Span<const PageKey> keys, int64_t elsewhere,
                         bool is_survey) {
  Part part = {&group, nullptr};
  part.fetch =
      part.fetcher().Begin(keys, generation_, elsewhere, {is_survey, [this] { Update(); }});
  if (expedited_) part.fetcher().Expedite(*part.fetch);
  return part;
}

void RequestFetch::Update() {
  // A store that is slow to answer holds up nothing past a fetch's patience.
  const auto has_had_its_time = [](const Part& survey) {
    return IsFinished(survey) || absl::Now() >= survey.fetch->patience_end();
  };
  while (std::ranges::all_of(round_, IsFinished) &&
         std::ranges::all_of(surveys_, has_had_its_time) && CloseRound()) {
    int64_t evidence = std::ssize(lost_);
    for (const Part& survey : surveys_) evidence += survey.fetch->answers();
    if (evidence == std::exchange(evidence_, evidence)) break;
    if (const int64_t goal = LongestHit(); goal != std::exchange(goal_, goal)) BeginRound();
  }
  const auto is_whole = [](const Part& part) { return part.fetch->next_keys().empty(); };
  if (goal_ == std::ssize(keys_) && std::ranges::all_of(round_, is_whole)) {
    for (const Part& survey : surveys_) survey.fetcher().Stop(*survey.fetch);
  }
  if (std::ranges::none_of(surveys_, IsRunning) && std::ranges::none_of(round_, IsRunning)) {
    ticket_.reset();
  } else if (!ticket_) {
    ticket_ = cache_.fetches().Begin();
  }
}

bool RequestFetch::CloseRound() {
  for (const Part& part : round_) {
    lacked_room_ |= part.fetch->cut_short();
    if (part.fetch->HasGivenWay()) return false;
    const int64_t missing = std::ssize(part.fetch->next_keys());
    if (missing == 0) continue;
    lost_.emplace(part.group->index(),
                  part.group->is_full() ? part.end - missing : *(part.pages.end() - missing));
  }
  return generation_ == cache_.groups().front()->generation();
}

int64_t RequestFetch::LongestHit() const {
  const auto can_get = [&](GroupTiers& group, int64_t page) {
    const bool is_listed = surveys_[group.index()].fetch->IsListed(page);
    return (is_listed && !lost_.contains({group.index(), page})) || group.InMemory(keys_[page]);
  };
  int64_t limit = std::ssize(keys_);
  for (const auto& group : cache_.groups()) {
    if (!group->is_full()) continue;
    limit = group->LongestHit(limit, [&](int64_t page) { return can_get(*group, page); });
  }
  return cache_.FitToTails(limit, can_get);
}

void RequestFetch::BeginRound() {
  for (Part& part : std::exchange(round_, {})) {
    fetched_earlier_.Cover(FetchedBy(part));
    part.group->is_full() ? earlier_.push_back(std::move(part)) : part.fetcher().Stop(*part.fetch);
  }
  const auto keys = absl::MakeConstSpan(keys_).first(goal_);
  for (const auto& group : cache_.groups()) {
    std::vector<int64_t> pages;
    if (group->is_full()) {
      round_.push_back(Begin(*group, keys, group->device().CountRun(keys), /*is_survey=*/false));
    } else {
      std::vector<PageKey> wanted;
      for (int64_t page = group->FirstPageOfHit(goal_); page < goal_; ++page) {
        if (group->device().FindPublished(keys[page]) != kNoEntry) continue;
        pages.push_back(page);
        wanted.push_back(keys[page]);
      }
      round_.push_back(Begin(*group, wanted, 0, /*is_survey=*/false));
    }
    round_.back().pages = std::move(pages);
    round_.back().end = goal_;
  }
}

std::optional<Part> RequestFetch::FindPending() const {
  for (const std::vector<Part>* parts : {&round_, &surveys_}) {
    for (const Part& part : *parts) {
      if (!part.fetch->done()) return Part{part.group, part.fetch};
    }
  }
  return std::nullopt;
}

PageRange RequestFetch::FetchedBy(const Part& part) const {
  const PageRange own = part.fetch->fetched();
  if (part.group->is_full() || own.begin == own.end) return own;
  return {cache_.LeadingPages(*part.group, part.end, part.pages[own.begin]),
          part.pages[own.end - 1] + 1};
}

PageRange RequestFetch::fetched() const {
  PageRange pages = fetched_earlier_;
  for (const Part& part : round_) pages.Cover(FetchedBy(part));
  return pages;
}

bool RequestFetch::IsWorthRepeating(int64_t pages) const {
  if (keys_.empty() && !round_.empty()) return round_.front().fetch->IsWorthRepeating(pages);
  const auto has_lost_room = [](const Part& part) {
    return part.fetch->IsWorthRepeating(INT64_MAX);
  };
  return lacked_room_ || std::ranges::any_of(round_, has_lost_room) ||
         (pages < goal_ && std::ranges::all_of(round_, IsFinished));
}

void RequestFetch::Expedite() {
  expedited_ = true;
  for (const std::vector<Part>* parts : {&surveys_, &earlier_, &round_}) {
    for (const Part& part : *parts) part.fetcher().Expedite(*part.fetch);
  }
}

void RequestFetch::Stop() {
  for (const std::vector<Part>* parts : {&surveys_, &earlier_, &round_}) {
    for (const Part& part : *parts) part.fetcher().Stop(*part.fetch);
  }
  ticket_.reset();
}

}  // namespace kvtier::internal
