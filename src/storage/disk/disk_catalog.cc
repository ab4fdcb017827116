#include "storage/disk/disk_catalog.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// A segment takes this share of the budget. It is what a change of page size or of budget frees at
// a time.
constexpr int64_t kUsualSegments = 16;
constexpr size_t kMaxSegments = 64;
constexpr auto kGrowthRetry = std::chrono::seconds(1);

}  // namespace

const Segment& DiskCatalog::Page::segment() const { return *shelf_->segment; }

DiskCatalog::DiskCatalog(StoreDirectory directory, int64_t bytes)
    : budget_(bytes - StoreDirectory::kOverheadBytes), directory_(std::move(directory)) {}

DiskCatalog::~DiskCatalog() {
  if (directory_.is_inherited()) return;  // The cells may since hold other pages.
  for (const auto& [stamp, page] : by_stamp_) {
    if (page->stamp_unsaved_ && !page->segment().WriteHeader(page->cell_, page->header_).ok())
      break;
  }
}

absl::Status DiskCatalog::Load() {
  const std::lock_guard lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(std::vector<std::unique_ptr<Segment>> segments,
                          directory_.OpenSegments());
  for (std::unique_ptr<Segment>& segment : segments) {
    if (segment->shape().file_bytes() > budget_) {
      KVTIER_RETURN_IF_ERROR(directory_.Delete(segment->name()));
      continue;
    }
    shelves_.push_back(std::make_unique<Shelf>(Shelf{.segment = std::move(segment)}));
    KVTIER_RETURN_IF_ERROR(LoadShelf(*shelves_.back()));
  }
  if (!by_stamp_.empty()) last_stamp_ = by_stamp_.rbegin()->first;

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
  return absl::OkStatus();
}

absl::Status DiskCatalog::LoadShelf(Shelf& shelf) {
  KVTIER_ASSIGN_OR_RETURN(std::vector<Segment::Entry> entries, shelf.segment->Recover());
  for (Segment::Entry& entry : entries) {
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
    KVTIER_RETURN_IF_ERROR(older->segment().ClearHeader(older->cell_));
    FreeIfUnused(older);
  }
  return absl::OkStatus();
}

DiskCatalog::Stamps DiskCatalog::NewStamps(size_t count) {
  const std::lock_guard lock(mutex_);
  last_stamp_ += count;
  return {.oldest = last_stamp_ - count + 1, .newest = last_stamp_};
}

bool DiskCatalog::Contains(std::string_view key, uint64_t stamp) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return false;
  Use(found->second, stamp);
  return true;
}

absl::StatusOr<DiskCatalog::Page*> DiskCatalog::Hold(std::string_view key, int64_t page_bytes,
                                                     uint64_t stamp) {
  const std::lock_guard lock(mutex_);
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
  std::unique_lock lock(mutex_);
  Shelf* shelf = nullptr;
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(shelf, MakeRoom(page_bytes, stamps, lock));
    if (shelf != nullptr) break;
    const absl::Duration left = wait_until - absl::Now();
    if (left <= absl::ZeroDuration()) return nullptr;
    released_.wait_for(lock, absl::ToChronoNanoseconds(std::min(left, absl::Seconds(1))));
  }
  int64_t cell = shelf->pages.size();
  const bool was_used = !shelf->free_cells.empty();
  if (was_used) {
    cell = shelf->free_cells.back();
    shelf->free_cells.pop_back();
  }
  Page* page = AddHold(Place(
      *shelf, cell, {.key = std::string(key), .page_bytes = page_bytes, .stamp = stamps[item]}));
  lock.unlock();

  if (const absl::Status status = was_used ? page->segment().ClearHeader(cell) : absl::OkStatus();
      !status.ok()) {
    Release(page);
    return status;
  }
  return page;
}

void DiskCatalog::Release(Page* page) {
  const std::lock_guard lock(mutex_);
  --page->holds_;
  --page->shelf_->holds;
  FreeIfUnused(page);
  released_.notify_all();
}

absl::Status DiskCatalog::Publish(Page* page, uint64_t checksum) {
  page->header_.page_checksum = checksum;
  absl::Status status = page->segment().WriteHeader(page->cell_, page->header_);
  Page* replaced = nullptr;
  if (status.ok()) {
    const std::lock_guard lock(mutex_);
    if (const auto found = by_key_.find(page->header_.key); found != by_key_.end()) {
      replaced = AddHold(found->second);
      Unlist(replaced);
    }
    List(page);
  }
  Release(page);
  if (replaced != nullptr) status.Update(Discard(replaced));
  return status;
}

absl::Status DiskCatalog::Discard(Page* page) {
  {
    const std::lock_guard lock(mutex_);
    if (page->listed_) Unlist(page);
  }
  absl::Status status = page->segment().ClearHeader(page->cell_);
  Release(page);
  return status;
}

absl::Status DiskCatalog::Erase(std::string_view key) {
  std::unique_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return absl::OkStatus();
  Page* page = AddHold(found->second);
  lock.unlock();
  // It stays listed until its header is gone, or another Erase would succeed and leave that.
  absl::Status status = page->segment().ClearHeader(page->cell_);
  lock.lock();
  if (status.ok() && page->listed_) Unlist(page);
  lock.unlock();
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
absl::StatusOr<DiskCatalog::Shelf*> DiskCatalog::MakeRoom(int64_t page_bytes, Stamps stamps,
                                                          std::unique_lock<std::mutex>& lock) {
  bool may_grow = true;
  while (true) {
    Shelf* empty = nullptr;
    bool any_held = false;
    for (const std::unique_ptr<Shelf>& shelf : shelves_) {
      const SegmentShape& shape = shelf->segment->shape();
      const int64_t used = shelf->pages.size() - shelf->free_cells.size();
      if (shape.page_bytes == page_bytes && used < shape.cells) return shelf.get();
      if (used == 0) empty = shelf.get();
      any_held |= shelf->holds > 0;
    }
    if (growing_) return nullptr;
    if (const std::optional<SegmentShape> shape = NextSegment(page_bytes); shape && may_grow) {
      Grow(*shape, lock);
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
    if (victim->header_.page_bytes == page_bytes) {
      Unlist(victim);
      FreeIfUnused(victim);
    } else if (growth_failure_.ok() || absl::IsResourceExhausted(growth_failure_)) {
      KVTIER_RETURN_IF_ERROR(Drop(victim->shelf_));
    } else {
      return Unshared(growth_failure_);  // Freeing space would not cure it.
    }
  }
}

// The segment to add, if the budget allows one and the disk has not just refused one.
std::optional<SegmentShape> DiskCatalog::NextSegment(int64_t page_bytes) const {
  const int64_t unused = UnusedBytes();
  SegmentShape shape =
      SegmentShape::Fitting(page_bytes, std::min(unused, budget_ / kUsualSegments));
  shape.cells = std::max<int64_t>(shape.cells, 1);
  if (shape.file_bytes() > unused || shelves_.size() >= kMaxSegments) return std::nullopt;
  if (std::chrono::steady_clock::now() < next_growth_ && !shelves_.empty()) return std::nullopt;
  return shape;
}

// Adds as much of the segment as the disk has room for, or sets `growth_failure_`.
void DiskCatalog::Grow(SegmentShape shape, std::unique_lock<std::mutex>& lock) {
  const bool failed_before = !growth_failure_.ok();
  absl::StatusOr<std::unique_ptr<Segment>> segment;
  {
    growing_ = true;
    lock.unlock();
    const absl::Cleanup relock = [&] {
      lock.lock();
      growing_ = false;
      released_.notify_all();
    };
    do {
      segment = directory_.CreateSegment(shape);
    } while (absl::IsResourceExhausted(segment.status()) && (shape.cells /= 2) > 0);
    if (!segment.ok() && !failed_before) {
      Log(LogLevel::kWarning,
          absl::StrCat("the disk store stays below its size: ", segment.status().message()));
    }
  }
  growth_failure_ = segment.status();
  next_growth_ = std::chrono::steady_clock::now();
  if (segment.ok()) {
    shelves_.push_back(std::make_unique<Shelf>(Shelf{.segment = *std::move(segment)}));
  } else {
    next_growth_ += kGrowthRetry;
  }
}

// The least recently used page that can go. One of another size takes its whole segment with it.
DiskCatalog::Page* DiskCatalog::FindVictim(int64_t page_bytes, Stamps stamps) const {
  for (auto next = by_stamp_.begin(); next != by_stamp_.end();) {
    const auto [stamp, page] = *next;
    if (stamp >= stamps.oldest && stamp <= stamps.newest) {
      next = by_stamp_.lower_bound({stamps.newest + 1, nullptr});
      continue;
    }
    if ((page->header_.page_bytes == page_bytes ? page->holds_ : page->shelf_->holds) == 0) {
      return page;
    }
    ++next;
  }
  return nullptr;
}

absl::Status DiskCatalog::Drop(Shelf* shelf) {
  KVTIER_RETURN_IF_ERROR(directory_.Delete(shelf->segment->name()));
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
