#include "cache/cache_tier.h"

#include <algorithm>
#include <utility>

#include "core/access.h"
#include "runtime/pool_state.h"

namespace kvtier::internal {
namespace {

EntryId Last(const Chain& chain) { return chain.empty() ? kNoEntry : chain.back(); }

}  // namespace

CacheTier::CacheTier(Tier name, Pool pool, EntryTable table, EventFeed& feed)
    : name_(name), pool_(std::move(pool)), table_(std::move(table)), feed_(feed) {}

CacheTier::~CacheTier() { Clear(); }

PageAllocator& CacheTier::allocator() const { return Access::Impl(pool_)->allocator; }

TierStats CacheTier::stats() const {
  return {.pages = pool_.pages(),
          .free_pages = pool_.free_pages(),
          .evictable_pages = table_.evictable(),
          .cached_pages = table_.size(),
          .evictions = table_.evictions()};
}

void CacheTier::Attach(Chain& chain, absl::Span<const PageKey> keys) {
  if (chain.size() >= keys.size()) return;
  const EntryId before = Last(chain);
  table_.FindRun(keys.subspan(chain.size()), chain);
  table_.Hold(Last(chain));
  table_.Unhold(before);
}

void CacheTier::Link(Chain& chain, EntryId id) {
  table_.Hold(id);
  table_.Unhold(Last(chain));
  chain.push_back(id);
}

void CacheTier::Insert(Chain& chain, absl::Span<const PageKey> keys, absl::Span<const PageId> pages,
                       WriteId write) {
  if (keys.empty()) return;
  const EntryId before = Last(chain);
  table_.Insert(before, keys, pages, write, chain);
  table_.Unhold(before);
  Report(CacheEvent::Kind::kStored, absl::MakeSpan(chain).last(pages.size()));
}

void CacheTier::Fill(absl::Span<const EntryId> reserved, absl::Span<const PageId> pages,
                     WriteId write) {
  for (size_t i = 0; i < reserved.size(); ++i) {
    table_[reserved[i]].page = pages[i];
    table_[reserved[i]].note = write;
  }
  Report(CacheEvent::Kind::kStored, reserved);
}

void CacheTier::Shrink(Chain& chain, int64_t size) {
  if (size >= std::ssize(chain)) return;
  const EntryId before = chain.back();
  chain.resize(size);
  table_.Hold(Last(chain));
  table_.Unhold(before);
}

void CacheTier::Discard(Chain& chain, int64_t size) {
  EntryId id = Last(chain);
  Shrink(chain, size);
  std::vector<EntryId> removed;
  for (; id != kNoEntry && !table_[id].held() && !table_[id].has_children();
       id = table_[id].parent()) {
    table_.Erase(id);
    removed.push_back(id);
  }
  Free(removed);
}

Chain CacheTier::Share(const Chain& chain) {
  table_.Hold(Last(chain));
  return chain;
}

std::vector<EntryId> CacheTier::EvictFor(int64_t pages) {
  return table_.Evict(
      table_.Shortfall(pages, pool_.free_pages(), /*keep_runs=*/name_ == Tier::kHost));
}

void CacheTier::Free(absl::Span<const EntryId> removed) {
  allocator().Release(PagesOf(removed)).IgnoreError();
  Report(CacheEvent::Kind::kRemoved, removed);
}

std::vector<PageId> CacheTier::PagesOf(absl::Span<const EntryId> entries) const {
  std::vector<PageId> pages(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) pages[i] = table_[entries[i]].page;
  return pages;
}

void CacheTier::Report(CacheEvent::Kind kind, absl::Span<const EntryId> entries) {
  if (!feed_.enabled()) return;
  for (const EntryId id : entries) {
    CacheEvent event = {kind, name_, table_[id].key(), std::nullopt};
    if (const EntryId parent = table_[id].parent(); parent != kNoEntry) {
      event.parent = table_[parent].key();
    }
    feed_.Add(event);
  }
}

CacheTier::WriteId CacheTier::AddWrite(Write write) {
  DropEndedWrites();
  writes_.push_back(std::move(write));
  return first_write_ + writes_.size() - 1;
}

void CacheTier::CollectWrites(absl::Span<const EntryId> entries, std::vector<Write>& writes) {
  DropEndedWrites();
  if (writes_.empty()) return;
  WriteId previous = first_write_ - 1;
  for (const EntryId id : entries) {
    const WriteId write = table_[id].note;
    if (write == std::exchange(previous, write) || write - first_write_ >= writes_.size()) continue;
    const Write& found = writes_[write - first_write_];
    const auto is_found = [&](const Write& other) { return other.end == found.end; };
    if (found.end && std::none_of(writes.begin(), writes.end(), is_found)) writes.push_back(found);
  }
}

void CacheTier::DropEndedWrites() {
  while (!writes_.empty() &&
         (!writes_.front().end || writes_.front().end->Reached().value_or(false))) {
    writes_.pop_front();
    ++first_write_;
  }
}

}  // namespace kvtier::internal
