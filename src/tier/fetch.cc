#include "tier/fetch.h"

#include <algorithm>
#include <cassert>
#include <utility>

#include "absl/time/clock.h"
#include "tier/claim.h"

namespace kvtier::internal {
namespace {

// Longer than a look-up on a healthy network, and short beside the prefill that a hit saves.
constexpr absl::Duration kPatience = absl::Milliseconds(50);

}  // namespace

Fetch::Fetch(PageTier& tier, SpareChains& spares, std::vector<PageKey> keys, int64_t generation,
             int64_t elsewhere, size_t levels, std::function<void()> on_given_way,
             FetchOptions options)
    : tier_(tier),
      spares_(spares),
      keys_(std::move(keys)),
      generation_(generation),
      elsewhere_(elsewhere),
      start_(elsewhere + tier.CountRun(absl::MakeSpan(keys_).subspan(elsewhere))),
      number_(spares.NewNumber()),
      patience_end_(absl::Now() + kPatience),
      options_(std::move(options)),
      listed_(levels),
      next_(start_),
      chain_(tier, generation_),
      // The youngest gives way first, since it will be admitted last.
      offer_(spares, chain_, {SpareChains::Kind::kPrefetch, -number_}, std::move(on_given_way)) {
  if (levels == 0 || next_keys().empty()) Finish();
}

void Fetch::SetListed(size_t level, absl::Span<const absl::Status> answers) {
  assert(answers.size() == keys_to_look_up().size());
  for (const absl::Status& answer : answers) listed_[level].push_back(answer.ok());
  if (!options_.is_survey) FindListedEnd();
}

int64_t Fetch::answers() const {
  return std::ranges::count_if(listed_, [](const auto& pages) { return !pages.empty(); });
}

bool Fetch::Lists(size_t level, int64_t page) const {
  return page - start_ < std::ssize(listed_[level]) && listed_[level][page - start_];
}

std::optional<size_t> Fetch::NearestWith(int64_t page) const {
  for (size_t level = 0; level < listed_.size(); ++level) {
    if (Lists(level, page)) return level;
  }
  return std::nullopt;
}

void Fetch::FindListedEnd() {
  listed_end_ = std::max(listed_end_, next_);
  while (NearestWith(listed_end_)) ++listed_end_;
}

std::optional<size_t> Fetch::Advance(const std::deque<StoreLevel>& levels, absl::Time now) {
  assert(!finished_ && !reading());
  if (!options_.is_survey) {
    next_ += tier_.CountRun(next_keys());
    FindListedEnd();
  }
  cut_short_ = HasGivenWay();
  if (cut_short_ || next_keys().empty() || generation_ != tier_.table().generation()) {
    Finish();
    return std::nullopt;
  }
  bool expects_an_answer = false;
  for (size_t level = 0; level < listed_.size(); ++level) {
    if (!options_.is_survey && Lists(level, next_)) return level;
    if (!listed_[level].empty()) continue;
    if (now < patience_end_) return std::nullopt;
    expects_an_answer |= !levels[level].silent();
  }
  if (!expects_an_answer) Finish();
  return std::nullopt;
}

OwnedPages Fetch::BeginRead(size_t level, int64_t most) {
  int64_t count = 0;
  while (count < most && NearestWith(next_ + count) == level) ++count;
  const auto before = absl::MakeConstSpan(keys_).first(next_);
  if (chain_.empty()) chain_ = Chain::Find(tier_, generation_, before, elsewhere_);
  chain_.Attach(before);
  if (!expedited_) offer_.Renew();

  if (expedited_) spares_.GiveWay(count, SpareChains::Kind::kCopy);
  count = std::min(count, tier_.available());
  tier_.MakeRoom(count);
  OwnedPages pages = tier_.Take(count).value_or(OwnedPages());
  reading_ = pages.size();
  cut_short_ = !reading();
  if (cut_short_) Finish();
  return pages;
}

Chain Fetch::EndRead(size_t level, OwnedPages pages, absl::Span<const absl::Status> results) {
  assert(pages.size() == reading_ && std::ssize(results) == reading_);
  reading_ = 0;
  const int64_t first = next_;
  for (int64_t i = std::ssize(results); i-- > 0;) {
    if (results[i].ok()) continue;
    // Another level may have the page. After an error this one is not asked again.
    std::vector<bool>& listed = listed_[level];
    const auto page = listed.begin() + (first + i - start_);
    std::fill(page, absl::IsNotFound(results[i]) ? page + 1 : listed.end(), false);
    listed_end_ = 0;
    pages.Cut(i);
  }
  if (generation_ != tier_.table().generation()) pages.Cut(0);
  if (pages.size() == 0) return {tier_, generation_};

  next_ += pages.size();
  Chain arrived =
      Claim::Reserve(tier_, KeyRun::Of(keys_, first, next_, generation_), std::move(pages))
          .Publish(nullptr);
  if (finished_ || HasGivenWay()) return arrived;
  fetched_ = {read_ == 0 ? first : fetched_.begin, next_};
  read_ += next_ - first;
  chain_.Join(arrived.Share());
  if (!expedited_) offer_.Renew();
  return arrived;
}

void Fetch::Run(const Backlog::Ticket& ticket) {
  if (!ticket_ && !finished_) ticket_ = ticket;
  paused_since_.reset();
}

absl::Time Fetch::Pause(absl::Time now) {
  ticket_.reset();
  return *(paused_since_ = paused_since_.value_or(now));
}

void Fetch::Expedite() {
  expedited_ = true;
  done_ = finished_;
  offer_.Withdraw();
}

void Fetch::Finish() {
  done_ = finished_ = true;
  ticket_.reset();
}

void Fetch::Stop() {
  Finish();
  offer_.Withdraw();
  chain_.Cut(0);
}

}  // namespace kvtier::internal
