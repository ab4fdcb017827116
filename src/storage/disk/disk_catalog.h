#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/mutex.h"
#include "storage/disk/segment.h"
#include "storage/disk/store_directory.h"

namespace kvtier::internal {

// Which page is in which cell of a disk store, and which goes next. It keeps the files within their
// budget and their indexes true: a cell's header is cleared before the cell is written, and written
// once the page is whole. It moves no pages. Whoever has it write must hold a NoFileSizeSignal.
// Thread-safe.
class DiskCatalog {
  struct Shelf;

 public:
  // While a caller holds a page, its cell is not reused, even if the key is replaced or erased.
  class Page {
   public:
    const DiskSegment& segment() const;
    int64_t cell() const { return cell_; }
    uint64_t checksum() const { return header_.page_checksum; }

   private:
    friend class DiskCatalog;
    RecordHeader header_;
    Shelf* shelf_ = nullptr;
    int64_t cell_ = 0;
    int holds_ = 0;
    bool listed_ = false;
    bool stamp_unsaved_ = false;
  };

  // The stamps of one call, newer than all before. Its first key gets the newest.
  struct Stamps {
    uint64_t operator[](size_t item) const { return newest - item; }
    uint64_t oldest;
    uint64_t newest;
  };

  DiskCatalog(StoreDirectory directory, int64_t bytes);
  // Saves the order of use.
  ~DiskCatalog();

  // Reads the indexes, and drops segments until the rest fit. Call it once, first.
  absl::Status Load();

  // Begins a call. Now and then that notices removed files, and a new limit on their size.
  Stamps NewStamps(size_t count);

  // These two count as a use.
  bool Contains(std::string_view key, uint64_t stamp);
  absl::StatusOr<Page*> Hold(std::string_view key, int64_t page_bytes, uint64_t stamp);

  // Returns a held, unlisted page with an empty cell. It evicts if it must, but no page that has
  // one of `stamps`. Null if, until `wait_until`, all that could make room was held, or another
  // caller was creating a segment.
  absl::StatusOr<Page*> Reserve(std::string_view key, int64_t page_bytes, Stamps stamps,
                                size_t item, absl::Time wait_until);

  // Each of these ends a hold. Publish lists a reserved page in place of the key's old one. Discard
  // forgets this very page, never a newer one with its key.
  void Release(Page* page);
  absl::Status Publish(Page* page, uint64_t checksum);
  absl::Status Discard(Page* page);

  absl::Status Erase(std::string_view key);

 private:
  // A segment and what is in it.
  struct Shelf {
    std::unique_ptr<DiskSegment> segment;
    std::vector<std::unique_ptr<Page>> pages;  // By cell, up to the last that was ever used.
    std::vector<int64_t> free_cells;           // The gaps in `pages`.
    int64_t holds = 0;
    bool is_removed = false;  // By somebody else. It lists no page, and goes with its last hold.
  };

  absl::Status LoadShelf(Shelf& shelf) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Shrink(const std::vector<std::unique_ptr<DiskSegment>>& too_large)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string Inspect() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Page* Place(Shelf& shelf, int64_t cell, RecordHeader header)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void List(Page* page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unlist(Page* page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Use(Page* page, uint64_t stamp) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Page* AddHold(Page* page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FreeIfUnused(Page* page) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two let go of the lock while they create a segment.
  absl::StatusOr<Shelf*> MakeRoom(int64_t page_bytes, Stamps stamps)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Grow(SegmentShape shape) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Takes(const Shelf& shelf, int64_t page_bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<SegmentShape> NextSegment(int64_t page_bytes) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Page* FindVictim(int64_t page_bytes, Stamps stamps) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Drop(Shelf* shelf) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int64_t UnusedBytes() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int64_t budget_;  // For segments.
  Mutex mutex_;
  Condition changed_;
  uint64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;  // Holds and growths that have ended.
  StoreDirectory directory_;                      // Used under `mutex_`, but see `growing_`.
  std::vector<std::unique_ptr<Shelf>> shelves_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string_view, Page*> by_key_ ABSL_GUARDED_BY(mutex_);
  absl::btree_set<std::pair<uint64_t, Page*>> by_stamp_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_stamp_ ABSL_GUARDED_BY(mutex_) = 0;
  // A segment is being created. Meanwhile its creator alone uses `directory_`.
  bool growing_ ABSL_GUARDED_BY(mutex_) = false;
  // Why the last segment could not be created, and when to try again.
  absl::Status growth_failure_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point next_growth_ ABSL_GUARDED_BY(mutex_);
  int64_t file_limit_ ABSL_GUARDED_BY(mutex_) = INT64_MAX;
  std::chrono::steady_clock::time_point next_inspection_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
