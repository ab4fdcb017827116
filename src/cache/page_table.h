#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "cache/backup_batch.h"
#include "cache/entry_watch.h"
#include "cache/group_tiers.h"
#include "cache/request.h"
#include "cache/step_pages.h"
#include "tier/chain.h"
#include "tier/spare_chains.h"

namespace kvtier::internal {

// One request's pages in one layer group, in both tiers. All calls need the cache's lock, the
// destructor too.
//
// Its steps are in page_table_steps.cc, and its backups in page_table_backups.cc.
//
// - It is *resident* if every computed token has a device page.
// - Device page i is the page of the entry `device_[i]`, or else *private*: it lies past the chain,
//   or *duplicates* an entry that others were using.
// - Pages that are not resident wait in `host_`, which then starts no later than `device_` ends,
//   and past its end in `parked_`.
// - After a roll-back a chain may end in a page of which the request uses only a part.
// - Once it has begun, `host_` is spare while it is resident: anybody who needs room may empty it.
class PageTable {
 public:
  // Holds nothing. Both outlive it.
  PageTable(GroupTiers& group, const Request& request);
  // A fork, which shares the pages. `request` is a copy of the parent's.
  PageTable(const PageTable& parent, const Request& request);
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;
  ~PageTable();

  absl::Span<const PageId> pages() const { return pages_; }
  // The leading pages that the device has, and that either tier has.
  int64_t device_end() const { return device_.end(); }
  int64_t cached_end() const { return std::max(device_.end(), host_.end()); }

  // Before it begins: holds what the tiers have of the first `max_pages`, or lets go of the rest.
  void Match(int64_t max_pages);
  void CutMatch(int64_t max_pages);
  // The request counts what is held as computed.
  void Begin();
  // Backs up what is due, and tells the stores of the request. The eviction policies learn from
  // requests, and a request's forks are one, so they are told only if `is_last_fork`.
  void End(bool is_last_fork);

  // A step of `tokens` more. Plan is followed by Take or, if `step` acquired nothing, by Undo.
  void PlanStep(int64_t tokens, StepPages& step);
  void TakeStep(int64_t tokens, StepPages& step);
  void UndoStep() { CutDevice(plan_.device_end); }
  // `end` is behind all that the step has queued.
  void EndStep(const FencePtr& end);

  // Makes entries of the full pages whose ids are known, and adds those that are due to `backup`.
  void Publish(BackupBatch& backup) { Publish(backup, /*is_last_chance=*/false); }
  void PublishAlone() { PublishAlone(/*is_last_chance=*/false); }
  // Gives up the pages that a step took for tokens that were never computed.
  void DropUncomputed() { DropPages(request_.used_pages()); }
  // Follows the request after a roll-back.
  void Trim();
  // Moves all pages to the host, or changes nothing.
  absl::Status Suspend();

 private:
  // What PlanStep leaves for TakeStep and UndoStep.
  struct Plan {
    // Before pages that have come since the match were attached.
    int64_t device_end = 0;
    int64_t fresh_pages = 0;
    bool copies_last_page = false;
  };

  bool resident() const { return std::ssize(pages_) >= request_.used_pages(); }
  // Its keys are of an earlier weights version.
  bool stale() const { return request_.generation() != group_.generation(); }
  // The full pages that wait in `host_`, which are loaded as entries.
  absl::Span<const PageKey> keys_on_host() const;
  bool IsPrivate(int64_t page) const;
  // Whether its last page is partial, and may be an entry's or a fork's. Reads no page.
  bool MayShareLastPage() const;
  // Makes `host_` spare or not, and asserts the invariants.
  void Settle();

  // These also wake whoever waits for an entry that `device_` has let go of.
  void AttachDevice(absl::Span<const PageKey> keys);
  void CutDevice(int64_t end);
  // Gives up the device pages from `keep` on, behind `last_use_`.
  void DropPages(int64_t keep);
  // Puts its duplicates in the place of the entries' pages that nobody else holds, and frees those.
  void AdoptEntries();

  void PlanLoad(StepPages& step);
  void PlanWriteToLastPage(StepPages& step);
  void TakeLoad(StepPages& step);

  // At the last chance, pages that the host has lost or had no room for are offered again.
  void Publish(BackupBatch& backup, bool is_last_chance);
  void PublishAlone(bool is_last_chance);
  void MakeEntries(int64_t end);
  void OfferToHost(int64_t end, BackupBatch& backup, bool is_last_chance);
  // How many leading pages the backup policy wants on the host by now.
  int64_t PagesDueForBackup() const;
  // Makes `host_` start at the first page and cover the first `entries`, and parks the device pages
  // from `park_from` on.
  absl::Status BackUpForSuspension(int64_t entries, int64_t park_from);

  GroupTiers& group_;
  const Request& request_;
  // Older tables have lower ones.
  const int64_t number_;

  std::vector<PageId> pages_;
  Chain device_;
  // The end of its last step, which is behind every write and read of `pages_` on its behalf.
  FencePtr last_use_;
  bool begun_ = false;
  // False until a step has waited for those who wrote the pages that it found.
  bool has_run_ = false;
  Plan plan_;

  Chain host_;
  SpareChains::Offer offer_;
  OwnedPages parked_;
  FencePtr parked_write_;
  // Leading pages that an earlier request had computed too.
  int64_t reused_pages_ = 0;
  // Leading pages that have been backed up or counted as dropped.
  int64_t offered_pages_ = 0;

  // No earlier page is a duplicate. Empty if none is.
  std::optional<int64_t> first_duplicate_;
  // While there is a duplicate: on the last entry that keeps it from being adopted.
  EntryWatch watch_;
};

}  // namespace kvtier::internal
