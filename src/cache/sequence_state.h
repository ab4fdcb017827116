#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <vector>

#include "cache/cache_state.h"

namespace kvtier::internal {

class BackupBatch;

inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

// A request, from its match to its end: what a Prefix and then a Sequence point to. All calls but
// the destructor need the cache's lock.
//
// Page i of a *resident* sequence is `pages[i]`. That is the page of the entry `device[i]`, or else
// *private*: it lies past the chain, or duplicates an entry that others were using. Pages that are
// not resident wait in the chain `host` and, past its end, in `parked`. After a roll-back a chain
// may end in a page of which the sequence uses only a part.
class SequenceState {
 public:
  SequenceState(std::shared_ptr<CacheState> owner, RequestScope request_scope);
  // Takes the lock.
  ~SequenceState();
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;

  int64_t full_pages() const { return computed / cache->page_size; }
  // The pages that can be hits and leave a token to compute.
  int64_t matchable_pages() const { return (std::ssize(tokens) - 1) / cache->page_size; }
  bool resident() const { return std::ssize(pages) >= cache->PagesFor(computed); }
  // Its keys are of an earlier weights version.
  bool stale() const { return epoch != cache->epoch; }
  bool IsPrivate(int64_t page) const;

  // As a prefix: holds what the tiers have of the first `max_pages`, or lets go of the rest.
  void Match(int64_t max_pages);
  void CutMatch(int64_t max_pages);
  // Makes it a sequence.
  void Begin();

  absl::Status Append(absl::Span<const Token> more);
  absl::Status Truncate(int64_t length);
  // `child` is new.
  absl::Status ForkInto(SequenceState& child);
  absl::Status Suspend();

  // Makes entries of the full pages whose ids are known, and adds those that are due to `backup`.
  // `write` stands for `last_use`; it is made when first needed. At the last chance, pages that the
  // host has lost are offered again.
  void Publish(std::optional<CacheTier::WriteId>& write, BackupBatch& backup,
               bool is_last_chance = false);
  // Cuts a chain. No match can find the entries of a stale sequence, so they go with it.
  void LetGo(CacheTier& tier, Chain& chain, int64_t keep) const;
  // Gives up the device pages from `keep` on, behind `last_use`.
  void DropPages(int64_t keep);
  // A resident sequence holds its host pages only while nobody needs the room.
  void YieldHostPages();
  // Puts its duplicates in the place of the entries' pages that nobody else holds, and frees those.
  void AdoptEntries();

  const std::shared_ptr<CacheState> cache;
  const RequestScope scope;
  PageHasher hasher;
  int64_t epoch;
  std::vector<Token> tokens;
  // One for each full page of `tokens`.
  std::vector<PageKey> keys;
  int64_t computed = 0;
  Hit hit;
  // The range of its pages that a prefetch brought from storage.
  int64_t fetched_begin = 0;
  int64_t fetched_end = 0;

  std::vector<PageId> pages;
  Chain device;
  Chain host;
  std::vector<PageId> parked;
  // The end of the backup that fills `parked`.
  EventPtr parked_write;

  // The end of its last step, which is behind every write and read of `pages` on its behalf.
  EventPtr last_use;
  // False until a step has waited for those who wrote the pages that it found.
  bool has_run = false;
  bool in_step = false;
  bool suspended = false;

 private:
  absl::Status CheckNotInStep() const;
  void PublishAlone(bool is_last_chance = false);
  // How many leading pages the backup policy wants on the host by now.
  int64_t PagesDueForBackup() const;

  // Its place among the cache's sequences, once it has begun.
  std::optional<std::list<SequenceState*>::iterator> place_;
  // Leading pages that an earlier request had computed too.
  int64_t reused_pages_ = 0;
  // Leading pages that have been backed up or counted as dropped.
  int64_t offered_pages_ = 0;
  // No earlier page is a duplicate. Empty if none is.
  std::optional<int64_t> first_duplicate_;
  // How many of the request's forks are running, this one included.
  std::shared_ptr<int64_t> family_size_;
};

// Call this after device entries have been let go. Needs the lock.
void MergeDuplicates(CacheState& cache);

}  // namespace kvtier::internal
