#include "kvtier/page_index.h"

#include <algorithm>
#include <mutex>

#include "absl/container/flat_hash_set.h"
#include "core/run_list.h"
#include "core/status.h"
#include "index/entry_table.h"

namespace kvtier {

using internal::EntryId;
using internal::EntryTable;
using internal::kNoEntry;
using State = EntryTable::State;

// An entry's note counts the caller's holds; a reservation is one more hold in the table. An
// abandoned entry that has descendants stays, unseen, until they have gone or it is reserved again.
struct internal::PageIndexState {
  PageIndexState(EntryTable entries, int64_t page_count)
      : table(std::move(entries)), free(0, page_count), pages(page_count) {}

  std::vector<PageKey> Evict(int64_t count) {
    std::vector<PageKey> keys;
    std::vector<PageId> freed;
    for (const EntryId id : table.Evict(count)) {
      if (table[id].state == State::kPublished) keys.push_back(table[id].key());
      freed.push_back(table[id].page);
    }
    free.Give(freed);
    return keys;
  }

  absl::Status EndReservations(absl::Span<const PageKey> keys, State outcome) {
    const std::vector<EntryId> ids = table.FindAll(keys);
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] == kNoEntry || table[ids[i]].state != State::kReserved) {
        for (size_t j = 0; j < i; ++j) table[ids[j]].state = State::kReserved;
        return internal::InvalidArgument("keys[", i, "] (", keys[i].ToHex(), ") is not reserved");
      }
      table[ids[i]].state = outcome;
    }
    std::vector<PageId> freed;
    for (EntryId id : ids) {
      table.Unhold(id);
      for (; id != kNoEntry && IsUseless(table[id]); id = table[id].parent()) {
        table.Erase(id);
        freed.push_back(table[id].page);
      }
    }
    free.Give(freed);
    return absl::OkStatus();
  }

  static bool IsUseless(const EntryTable::Entry& entry) {
    return entry.state == State::kAbandoned && !entry.held() && !entry.has_children();
  }

  std::mutex mutex;
  EntryTable table;
  internal::RunList free;
  const int64_t pages;
};

absl::StatusOr<PageIndex> PageIndex::Create(const PageIndexOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(EntryTable table,
                          EntryTable::Create(options.pages, options.page_size, options.eviction));
  return PageIndex(std::make_shared<internal::PageIndexState>(std::move(table), options.pages));
}

int64_t PageIndex::Lookup(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  std::vector<EntryId> found;
  impl_->table.FindRun(keys, found);
  return std::ssize(found);
}

std::vector<PageId> PageIndex::Hold(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  EntryTable& table = impl_->table;
  std::vector<EntryId> found;
  table.FindRun(keys, found);
  std::vector<PageId> pages;
  pages.reserve(found.size());
  for (const EntryId id : found) {
    table.Hold(id);
    ++table[id].note;
    pages.push_back(table[id].page);
  }
  return pages;
}

absl::Status PageIndex::Release(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  EntryTable& table = impl_->table;
  const std::vector<EntryId> ids = table.FindAll(keys);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] == kNoEntry || table[ids[i]].note == 0) {
      for (size_t j = 0; j < i; ++j) ++table[ids[j]].note;
      return internal::InvalidArgument("keys[", i, "] (", keys[i].ToHex(), ") is not held");
    }
    --table[ids[i]].note;
  }
  for (const EntryId id : ids) table.Unhold(id);
  return absl::OkStatus();
}

absl::StatusOr<Reservation> PageIndex::Reserve(absl::Span<const PageKey> keys,
                                               const std::optional<PageKey>& parent) const {
  const std::lock_guard lock(impl_->mutex);
  EntryTable& table = impl_->table;
  const std::vector<EntryId> present = table.FindAll(keys);
  const int64_t missing = std::count(present.begin(), present.end(), kNoEntry);
  absl::flat_hash_set<PageKey> seen;
  seen.reserve(missing);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (present[i] == kNoEntry && !seen.insert(keys[i]).second) {
      return internal::InvalidArgument("keys[", i, "] (", keys[i].ToHex(), ") is listed twice");
    }
  }

  // The chain must not lose its own pages to make room.
  const EntryId first_parent = parent ? table.Find(*parent) : kNoEntry;
  table.Hold(first_parent);
  for (const EntryId id : present) table.Hold(id);

  Reservation result;
  const int64_t placed = std::min(missing, impl_->free.size() + table.evictable());
  result.evicted = impl_->Evict(table.Shortfall(placed, impl_->free.size(), /*keep_runs=*/true));
  const std::vector<PageId> fresh = impl_->free.Take(placed);
  const auto reserve = [&](EntryId id, size_t position) {
    table.Hold(id);
    table[id].state = State::kReserved;
    result.keys.push_back(keys[position]);
    result.pages.push_back(table[id].page);
    result.positions.push_back(position);
  };
  absl::Span<const PageId> unused = fresh;
  EntryId previous = first_parent;
  for (size_t i = 0; i < keys.size();) {
    if (present[i] != kNoEntry) {
      // It may have been reserved while its parent was absent.
      if (previous != kNoEntry && table[present[i]].parent() == kNoEntry) {
        table.Adopt(present[i], previous);
      }
      previous = present[i];
      if (table[previous].state == State::kAbandoned) reserve(previous, i);
      ++i;
      continue;
    }
    if (unused.empty()) {
      result.unplaced = keys.size() - i;
      break;
    }
    // There are no more unused pages than missing keys.
    size_t count = 1;
    while (count < unused.size() && present[i + count] == kNoEntry) ++count;
    std::vector<EntryId> added;
    table.Insert(previous, keys.subspan(i, count), unused.first(count), /*note=*/0, added);
    unused.remove_prefix(count);
    for (const EntryId id : added) reserve(id, i++);
    previous = added.back();
    table.Unhold(previous);
  }

  for (const EntryId id : present) table.Unhold(id);
  table.Unhold(first_parent);
  return result;
}

absl::Status PageIndex::Publish(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->EndReservations(keys, State::kPublished);
}

absl::Status PageIndex::Abandon(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->EndReservations(keys, State::kAbandoned);
}

void PageIndex::Touch(absl::Span<const PageKey> keys) const {
  const std::lock_guard lock(impl_->mutex);
  EntryTable& table = impl_->table;
  std::vector<EntryId> ids = table.FindAll(keys);
  std::erase(ids, kNoEntry);
  for (const EntryId id : ids) table.Hold(id);
  table.Use(ids);
  for (const EntryId id : ids) table.Unhold(id);
}

std::vector<PageKey> PageIndex::Evict(int64_t count) const {
  const std::lock_guard lock(impl_->mutex);
  return impl_->Evict(std::clamp<int64_t>(count, 0, impl_->table.evictable()));
}

PageIndexStats PageIndex::stats() const {
  const std::lock_guard lock(impl_->mutex);
  return {.pages = impl_->pages,
          .free_pages = impl_->free.size(),
          .evictable_pages = impl_->table.evictable(),
          .evictions = impl_->table.evictions()};
}

}  // namespace kvtier
