#pragma once

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "storage/disk/segment.h"
#include "storage/disk/store_directory.h"

namespace kvtier::internal {

// Which page is in which cell of a disk store, and which goes next. It keeps the files within their
// budget and their indexes true: a cell's header is cleared before the cell is written, and written
// once the page is whole. It moves no pages. Thread-safe.
class DiskCatalog {
  struct Shelf;

 public:
  // While a caller holds a page, its cell is not reused, even if the key is replaced or erased.
  class Page {
   public:
    const Segment& segment() const;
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
    std::unique_ptr<Segment> segment;
    std::vector<std::unique_ptr<Page>> pages;  // By cell, up to the last that was ever used.
    std::vector<int64_t> free_cells;           // The gaps in `pages`.
    int64_t holds = 0;
  };

  // The rest need `mutex_`.
  absl::Status LoadShelf(Shelf& shelf);
  Page* Place(Shelf& shelf, int64_t cell, RecordHeader header);
  void List(Page* page);
  void Unlist(Page* page);
  void Use(Page* page, uint64_t stamp);
  Page* AddHold(Page* page);
  void FreeIfUnused(Page* page);
  // These two let go of it while they create a segment.
  absl::StatusOr<Shelf*> MakeRoom(int64_t page_bytes, Stamps stamps,
                                  std::unique_lock<std::mutex>& lock);
  void Grow(SegmentShape shape, std::unique_lock<std::mutex>& lock);
  std::optional<SegmentShape> NextSegment(int64_t page_bytes) const;
  Page* FindVictim(int64_t page_bytes, Stamps stamps) const;
  absl::Status Drop(Shelf* shelf);
  int64_t UnusedBytes() const;

  const int64_t budget_;  // For segments.
  std::mutex mutex_;
  std::condition_variable released_;
  StoreDirectory directory_;
  std::vector<std::unique_ptr<Shelf>> shelves_;
  absl::flat_hash_map<std::string_view, Page*> by_key_;
  absl::btree_set<std::pair<uint64_t, Page*>> by_stamp_;
  uint64_t last_stamp_ = 0;
  // A segment is being created. Meanwhile its creator alone uses `directory_`.
  bool growing_ = false;
  // Why the last segment could not be created, and when to try again.
  absl::Status growth_failure_;
  std::chrono::steady_clock::time_point next_growth_;
};

}  // namespace kvtier::internal
