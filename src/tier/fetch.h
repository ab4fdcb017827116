#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "core/backlog.h"
#include "tier/chain.h"
#include "tier/spare_chains.h"
#include "tier/store_level.h"

namespace kvtier::internal {

// Pages `begin` to `end - 1` of a request.
struct PageRange {
  int64_t begin = 0;
  int64_t end = 0;

  // Grows to cover `other` too.
  void Cover(PageRange other) {
    if (other.begin == other.end) return;
    *this =
        begin == end ? other : PageRange{std::min(begin, other.begin), std::max(end, other.end)};
  }
};

struct FetchOptions {
  // It only asks the levels which pages they have, and finishes with their answers.
  bool is_survey = false;
  // Called under the lock whenever it may have changed. It may begin and stop fetches.
  std::function<void()> on_change{};
};

// One request's way through the stores: what each level has of it, and how far it has come. It
// reads its pages in order, one piece at a time. Until it is expedited, it holds them as a spare
// chain. The tier's lock guards it, and only the fetcher changes it, but for the emptying of that
// chain.
class Fetch {
 public:
  // The first `elsewhere` of `keys` need not be in the tier.
  Fetch(PageTier& tier, SpareChains& spares, std::vector<PageKey> keys, int64_t generation,
        int64_t elsewhere, size_t levels, std::function<void()> on_given_way, FetchOptions options);

  // Older fetches have lower ones.
  int64_t number() const { return number_; }
  int64_t generation() const { return generation_; }
  // Waiting would bring nothing more. It may still go on, if the quota was why.
  bool done() const { return done_; }
  // The pages that it read lie in this range.
  PageRange fetched() const { return fetched_; }
  // Whether another fetch would bring more to a request that has `pages` in memory now.
  bool IsWorthRepeating(int64_t pages) const {
    return cut_short_ || HasGivenWay() || pages < next_;
  }

  bool cut_short() const { return cut_short_; }
  bool HasGivenWay() const { return read_ > 0 && chain_.empty(); }
  // How many levels have answered its look-up, and whether any has listed the page.
  int64_t answers() const;
  bool IsListed(int64_t page) const { return page >= start_ && NearestWith(page); }
  const std::function<void()>& on_change() const { return options_.on_change; }

  // It has neither finished nor paused.
  bool running() const { return ticket_ != nullptr; }
  bool expedited() const { return expedited_; }
  bool finished() const { return finished_; }
  bool reading() const { return reading_ > 0; }
  // What it holds of the pages that it read.
  int64_t held_pages() const { return chain_.empty() ? 0 : read_; }
  // What the levels have listed and it has not begun to read.
  int64_t pages_to_come() const { return std::max<int64_t>(0, listed_end_ - next_ - reading_); }
  absl::Span<const PageKey> next_keys() const { return absl::MakeSpan(keys_).subspan(next_); }

  // The keys that memory lacked at the start, which never change, and a level's answers for them.
  absl::Span<const PageKey> keys_to_look_up() const {
    return absl::MakeSpan(keys_).subspan(start_);
  }
  void SetListed(size_t level, absl::Span<const absl::Status> answers);

  // Passes what has come by another way. Then it names the nearest level that has the next page,
  // or finishes, or waits for a look-up. A level that is slow to answer is passed over, from
  // `patience_end()` on, for one that has the page, and for good if it is silent.
  std::optional<size_t> Advance(const std::deque<StoreLevel>& levels, absl::Time now);
  absl::Time patience_end() const { return patience_end_; }

  // Takes room for up to `most` pages that are to come from `level`. Finishes if there is none.
  OwnedPages BeginRead(size_t level, int64_t most);
  // Makes entries of the leading pages that have arrived, and returns the hold on them.
  Chain EndRead(size_t level, OwnedPages pages, absl::Span<const absl::Status> results);

  // It counts as running until it finishes or pauses.
  void Run(const Backlog::Ticket& ticket);
  // It waits at the quota. Returns since when.
  absl::Time Pause(absl::Time now);
  void MarkDone() { done_ = true; }
  void Expedite();
  // Finishes, and lets go of its pages.
  void Stop();

 private:
  bool Lists(size_t level, int64_t page) const;
  std::optional<size_t> NearestWith(int64_t page) const;
  void FindListedEnd();
  void Finish();

  PageTier& tier_;
  SpareChains& spares_;
  const std::vector<PageKey> keys_;
  const int64_t generation_;
  const int64_t elsewhere_;
  const int64_t start_;
  const int64_t number_;
  const absl::Time patience_end_;
  const FetchOptions options_;

  // For each level, empty until it has answered, and then for each page from `start_` on.
  std::vector<std::vector<bool>> listed_;
  // start_ <= next_ <= keys_.size(). Some level lists each page from next_ to listed_end_ - 1.
  int64_t next_;
  int64_t listed_end_ = 0;
  int64_t reading_ = 0;
  int64_t read_ = 0;
  PageRange fetched_;
  Chain chain_;
  SpareChains::Offer offer_;

  Backlog::Ticket ticket_;
  std::optional<absl::Time> paused_since_;
  bool expedited_ = false;
  bool done_ = false;
  bool finished_ = false;
  // It finished for lack of room.
  bool cut_short_ = false;
};

}  // namespace kvtier::internal
