#include "storage/disk/disk_catalog.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "storage/disk/file_size_limit.h"

namespace kvtier::internal {
namespace {

// A segment takes this share of the budget. It is what a change of page size or of budget frees at
// a time.
constexpr int64_t kUsualSegments = 16;
constexpr int64_t kMaxSegments = 64;
constexpr auto kGrowthRetry = std::chrono::seconds(1);
constexpr auto kInspectionInterval = std::chrono::milliseconds(100);

}  // namespace

const DiskSegment& DiskCatalog::Page::segment() const { return *shelf_->segment; }

DiskCatalog::DiskCatalog(StoreDirectory directory, int64_t bytes)
    : budget_(bytes - StoreDirectory::kOverheadBytes), directory_(std::move(directory)) {}

DiskCatalog::~DiskCatalog() {
  if (directory_.is_inherited()) return;  // The cells may since hold other pages.
  const NoFileSizeSignal no_signal;
  for (const auto& [stamp, page] : by_stamp_) {
    if (page->stamp_unsaved_ && !page->segment().WriteHeader(page->cell_, page->header_).ok())
      break;
  }
}

absl::Status DiskCatalog::Load() {
  const MutexLock lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(std::vector<std::unique_ptr<DiskSegment>> segments,
                          directory_.OpenSegments());
  std::vector<std::unique_ptr<DiskSegment>> too_large;
  for (std::unique_ptr<DiskSegment>& segment : segments) {
    if (segment->shape().file_bytes() > budget_) {
      too_large.push_back(std::move(segment));
      continue;
    }
    shelves_.push_back(std::make_unique<Shelf>(Shelf{.segment = std::move(segment)}));
    KVTIER_RETURN_IF_ERROR(LoadShelf(*shelves_.back()));
  }
  if (!by_stamp_.empty()) last_stamp_ = by_stamp_.rbegin()->first;
  return Shrink(too_large);
}

// Deletes the segments that exceed the budget each by itself, and then the least recently used.
absl::Status DiskCatalog::Shrink(const std::vector<std::unique_ptr<DiskSegment>>& too_large) {
  if (too_large.empty() && UnusedBytes() >= 0) return absl::OkStatus();
  int64_t pages = by_key_.size();
  int64_t bytes = budget_ - UnusedBytes();
  for (const std::unique_ptr<DiskSegment>& segment : too_large) {
    if (const auto entries = segment->ReadIndex(); entries.ok()) pages += entries->size();
    bytes += segment->shape().file_bytes();
    KVTIER_RETURN_IF_ERROR(directory_.Delete(*segment));
  }

  const auto last_use = [](const std::unique_ptr<Shelf>& shelf) {
    uint64_t stamp = 0;
    for (const std::unique_ptr<Page>& page : shelf->pages) {
      if (page != nullptr) stamp = std::max(stamp, page->header_.stamp);
    }
    return stamp;
  };
  while (UnusedBytes() < 0) {
    KVTIER_RETURN_IF_ERROR(Drop(std::ranges::min_element(shelves_, {}, last_use)->get()));
  }
  Log(LogLevel::kWarning,
      absl::StrCat("the disk store ", directory_.path(), " was opened with a size of ",
                   budget_ + StoreDirectory::kOverheadBytes, " bytes, less than it took: deleted ",
                   pages - by_key_.size(), " pages in ", bytes - (budget_ - UnusedBytes()),
                   " bytes of files, and kept ", by_key_.size(), " pages"));
  return absl::OkStatus();
}

absl::Status DiskCatalog::LoadShelf(Shelf& shelf) {
  KVTIER_ASSIGN_OR_RETURN(std::vector<DiskSegment::Entry> entries, shelf.segment->Recover());
  for (DiskSegment::Entry& entry : entries) {
    // Whatever the files say, the counter must never reach the limit.
    entry.header.stamp = std::min(entry.header.stamp, kStampLimit / 2);
    Page* page = Place(shelf, entry.cell, std::move(entry.header));
    const auto found = by_key_.find(page->header_.key);
    if (found == by_key_.end()) {
      List(page);
      continue;
    }
    // A writer was killed while it replaced this key.
    Page* older = page;
    if (found->second->header_.stamp < page->header_.stamp) {
      older = found->second;
      Unlist(older);
      List(page);
    }
    const absl::Status cleared = older->segment().ClearHeader(older->cell_);
    if (!absl::IsResourceExhausted(cleared)) KVTIER_RETURN_IF_ERROR(cleared);
    FreeIfUnused(older);
  }
  return absl::OkStatus();
}

// Returns a warning, or nothing.
std::string DiskCatalog::Inspect() {
  const auto now = std::chrono::steady_clock::now();
  if (now < next_inspection_ || growing_) return "";
  next_inspection_ = now + kInspectionInterval;

  // A removed file would take pages that no later opener finds, and space that nobody can see.
  const size_t pages_before = by_key_.size();
  int removed = 0;
  for (const std::unique_ptr<Shelf>& shelf : shelves_) {
    if (shelf->is_removed || directory_.Holds(*shelf->segment)) continue;
    shelf->is_removed = true;
    ++removed;
    for (const std::unique_ptr<Page>& page : shelf->pages) {
      if (page == nullptr || !page->listed_) continue;
      Unlist(page.get());
      FreeIfUnused(page.get());
    }
  }
  const auto is_done = [](const auto& shelf) { return shelf->is_removed && shelf->holds == 0; };
  if (std::erase_if(shelves_, is_done) > 0) next_growth_ = {};
  if (removed > 0) {
    return absl::StrCat(removed, " files of the disk store ", directory_.path(),
                        " were removed while it was open, with ", pages_before - by_key_.size(),
                        " pages");
  }

  const int64_t limit = FileSizeLimit();
  if (std::exchange(file_limit_, limit) == limit || limit >= budget_ / kMaxSegments) return "";
  return absl::StrCat("the disk store ", directory_.path(),
                      " stays below its size: it has at most ", kMaxSegments,
                      " files, which ulimit -f limits to ", limit, " bytes each");
}

DiskCatalog::Stamps DiskCatalog::NewStamps(size_t count) {
  std::string warning;
  uint64_t newest = 0;
  {
    const MutexLock lock(mutex_);
    warning = Inspect();
    newest = last_stamp_ += count;
  }
  if (!warning.empty()) Log(LogLevel::kWarning, warning);
  return {.oldest = newest - count + 1, .newest = newest};
}

bool DiskCatalog::Contains(std::string_view key, uint64_t stamp) {
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return false;
  Use(found->second, stamp);
  return true;
}

absl::StatusOr<DiskCatalog::Page*> DiskCatalog::Hold(std::string_view key, int64_t page_bytes,
                                                     uint64_t stamp) {
  const MutexLock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return AbsentPage();
  Page* page = found->second;
  if (page->header_.page_bytes != page_bytes) {
    return PageOfOtherSize(page->header_.page_bytes, page_bytes);
  }
  Use(page, stamp);
  return AddHold(page);
}

absl::StatusOr<DiskCatalog::Page*> DiskCatalog::Reserve(std::string_view key, int64_t page_bytes,
                                                        Stamps stamps, size_t item,
                                                        absl::Time wait_until) {
  if (SegmentShape::Fitting(page_bytes, budget_).cells == 0) {
    return absl::ResourceExhaustedError(absl::StrCat("a page of ", page_bytes,
                                                     " bytes does not fit in a disk store of ",
                                                     budget_ + StoreDirectory::kOverheadBytes));
  }
  Page* page = nullptr;
  bool was_used = false;
  {
    const MutexLock lock(mutex_);
    Shelf* shelf = nullptr;
    while (true) {
      KVTIER_ASSIGN_OR_RETURN(shelf, MakeRoom(page_bytes, stamps));
      if (shelf != nullptr) break;
      const auto has_changed = [this, seen = changes_] {
        mutex_.AssertHeld();
        return changes_ != seen;
      };
      if (!changed_.Await(mutex_, has_changed, wait_until - absl::Now())) return nullptr;
    }
    int64_t cell = shelf->pages.size();
    was_used = !shelf->free_cells.empty();
    if (was_used) {
      cell = shelf->free_cells.back();
      shelf->free_cells.pop_back();
    }
    page = AddHold(Place(
        *shelf, cell, {.key = std::string(key), .page_bytes = page_bytes, .stamp = stamps[item]}));
  }
  if (absl::Status status = was_used ? page->segment().ClearHeader(page->cell_) : absl::OkStatus();
      !status.ok()) {
    Release(page);
    return status;
  }
  return page;
}

void DiskCatalog::Release(Page* page) {
  const MutexLock lock(mutex_);
  --page->holds_;
  --page->shelf_->holds;
  FreeIfUnused(page);
  ++changes_;
  changed_.NotifyAll();
}

absl::Status DiskCatalog::Publish(Page* page, uint64_t checksum) {
  page->header_.page_checksum = checksum;
  absl::Status status = page->segment().WriteHeader(page->cell_, page->header_);
  Page* replaced = nullptr;
  if (status.ok()) {
    const MutexLock lock(mutex_);
    if (const auto found = by_key_.find(page->header_.key); found != by_key_.end()) {
      replaced = AddHold(found->second);
      Unlist(replaced);
    }
    if (!page->shelf_->is_removed) List(page);
  }
  Release(page);
  if (replaced != nullptr) status.Update(Discard(replaced));
  return status;
}

absl::Status DiskCatalog::Discard(Page* page) {
  {
    const MutexLock lock(mutex_);
    if (page->listed_) Unlist(page);
  }
  absl::Status status = page->segment().ClearHeader(page->cell_);
  Release(page);
  return status;
}

absl::Status DiskCatalog::Erase(std::string_view key) {
  Page* page = nullptr;
  {
    const MutexLock lock(mutex_);
    const auto found = by_key_.find(key);
    if (found == by_key_.end()) return absl::OkStatus();
    page = AddHold(found->second);
  }
  // It stays listed until its header is gone, or another Erase would succeed and leave that.
  absl::Status status = page->segment().ClearHeader(page->cell_);
  if (status.ok()) {
    const MutexLock lock(mutex_);
    if (page->listed_) Unlist(page);
  }
  Release(page);
  return status;
}

DiskCatalog::Page* DiskCatalog::Place(Shelf& shelf, int64_t cell, RecordHeader header) {
  while (shelf.pages.size() <= cell) {
    if (shelf.pages.size() < cell) shelf.free_cells.push_back(shelf.pages.size());
    shelf.pages.emplace_back();
  }
  shelf.pages[cell] = std::make_unique<Page>();
  Page* page = shelf.pages[cell].get();
  page->header_ = std::move(header);
  page->shelf_ = &shelf;
  page->cell_ = cell;
  return page;
}

void DiskCatalog::List(Page* page) {
  by_key_.emplace(page->header_.key, page);
  by_stamp_.emplace(page->header_.stamp, page);
  page->listed_ = true;
}

void DiskCatalog::Unlist(Page* page) {
  by_key_.erase(page->header_.key);
  by_stamp_.erase({page->header_.stamp, page});
  page->listed_ = false;
}

void DiskCatalog::Use(Page* page, uint64_t stamp) {
  if (stamp <= page->header_.stamp) return;
  by_stamp_.erase({page->header_.stamp, page});
  by_stamp_.emplace(stamp, page);
  page->header_.stamp = stamp;
  page->stamp_unsaved_ = true;
}

DiskCatalog::Page* DiskCatalog::AddHold(Page* page) {
  ++page->holds_;
  ++page->shelf_->holds;
  return page;
}

void DiskCatalog::FreeIfUnused(Page* page) {
  if (page->listed_ || page->holds_ > 0) return;
  page->shelf_->free_cells.push_back(page->cell_);
  page->shelf_->pages[page->cell_].reset();
}

// Returns a shelf with a free cell of this size, or null if a hold or a growth has to end first.
absl::StatusOr<DiskCatalog::Shelf*> DiskCatalog::MakeRoom(int64_t page_bytes, Stamps stamps) {
  if (SegmentShape{page_bytes, 1}.file_bytes() > file_limit_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a page of ", page_bytes, " bytes does not fit in a file, which ulimit -f limits to ",
        file_limit_, " bytes"));
  }
  bool may_grow = true;
  while (true) {
    Shelf* empty = nullptr;
    bool any_held = false;
    for (const std::unique_ptr<Shelf>& shelf : shelves_) {
      const SegmentShape& shape = shelf->segment->shape();
      const int64_t used = shelf->pages.size() - shelf->free_cells.size();
      if (Takes(*shelf, page_bytes) && used < shape.cells) return shelf.get();
      if (used == 0) empty = shelf.get();
      any_held |= shelf->holds > 0;
    }
    if (growing_) return nullptr;
    if (const std::optional<SegmentShape> shape = NextSegment(page_bytes); shape && may_grow) {
      Grow(*shape);
      may_grow = growth_failure_.ok();
      continue;
    }
    may_grow = true;  // What follows frees room, or returns.
    if (empty != nullptr) {
      KVTIER_RETURN_IF_ERROR(Drop(empty));
      continue;
    }
    Page* victim = FindVictim(page_bytes, stamps);
    if (victim == nullptr) {
      if (any_held) return nullptr;
      if (!growth_failure_.ok()) return Unshared(growth_failure_);
      return absl::ResourceExhaustedError("the disk store is full of this call's earlier pages");
    }
    if (Takes(*victim->shelf_, page_bytes)) {
      Unlist(victim);
      FreeIfUnused(victim);
    } else if (growth_failure_.ok() || absl::IsResourceExhausted(growth_failure_)) {
      KVTIER_RETURN_IF_ERROR(Drop(victim->shelf_));
    } else {
      return Unshared(growth_failure_);  // Freeing space would not cure it.
    }
  }
}

// Whether such a page can be written to the shelf. One that is over the file limit is only read.
bool DiskCatalog::Takes(const Shelf& shelf, int64_t page_bytes) const {
  const SegmentShape& shape = shelf.segment->shape();
  return shape.page_bytes == page_bytes && !shelf.is_removed && shape.file_bytes() <= file_limit_;
}

// The segment to add, if the budget allows one and the disk has not just refused one.
std::optional<SegmentShape> DiskCatalog::NextSegment(int64_t page_bytes) const {
  const int64_t unused = UnusedBytes();
  SegmentShape shape =
      SegmentShape::Fitting(page_bytes, std::min({unused, budget_ / kUsualSegments, file_limit_}));
  shape.cells = std::max<int64_t>(shape.cells, 1);
  if (shape.file_bytes() > unused || std::ssize(shelves_) >= kMaxSegments) return std::nullopt;
  if (std::chrono::steady_clock::now() < next_growth_ && !shelves_.empty()) return std::nullopt;
  return shape;
}

// Adds as much of the segment as the disk has room for, or sets `growth_failure_`.
void DiskCatalog::Grow(SegmentShape shape) {
  const bool failed_before = !growth_failure_.ok();
  growing_ = true;
  const absl::Cleanup finish = [this] {
    mutex_.AssertHeld();
    growing_ = false;
    ++changes_;
    changed_.NotifyAll();
  };
  absl::StatusOr<std::unique_ptr<DiskSegment>> segment;
  Unlocked(mutex_, [&] {
    do {
      segment = directory_.CreateSegment(shape);
    } while (absl::IsResourceExhausted(segment.status()) && (shape.cells /= 2) > 0);
    if (!segment.ok() && !failed_before) {
      Log(LogLevel::kWarning, absl::StrCat("the disk store ", directory_.path(),
                                           " stays below its size: ", segment.status().message()));
    }
  });
  growth_failure_ = segment.status();
  next_growth_ = std::chrono::steady_clock::now();
  if (segment.ok()) {
    shelves_.push_back(std::make_unique<Shelf>(Shelf{.segment = *std::move(segment)}));
  } else {
    next_growth_ += kGrowthRetry;
  }
}

// The least recently used page that can go. If its cell is of no use, its whole segment goes.
DiskCatalog::Page* DiskCatalog::FindVictim(int64_t page_bytes, Stamps stamps) const {
  for (auto next = by_stamp_.begin(); next != by_stamp_.end();) {
    const auto [stamp, page] = *next;
    if (stamp >= stamps.oldest && stamp <= stamps.newest) {
      next = by_stamp_.lower_bound({stamps.newest + 1, nullptr});
      continue;
    }
    if ((Takes(*page->shelf_, page_bytes) ? page->holds_ : page->shelf_->holds) == 0) {
      return page;
    }
    ++next;
  }
  return nullptr;
}

absl::Status DiskCatalog::Drop(Shelf* shelf) {
  KVTIER_RETURN_IF_ERROR(directory_.Delete(*shelf->segment));
  for (const std::unique_ptr<Page>& page : shelf->pages) {
    if (page != nullptr) Unlist(page.get());
  }
  std::erase_if(shelves_, [&](const std::unique_ptr<Shelf>& each) { return each.get() == shelf; });
  next_growth_ = {};
  return absl::OkStatus();
}

int64_t DiskCatalog::UnusedBytes() const {
  int64_t unused = budget_;
  for (const std::unique_ptr<Shelf>& shelf : shelves_)
    unused -= shelf->segment->shape().file_bytes();
  return unused;
}

}  // namespace kvtier::internal
