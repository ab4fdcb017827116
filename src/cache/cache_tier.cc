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

EntryId CacheTier::Insert(Chain& chain, const PageKey& key, PageId page) {
  const EntryId id = table_.Insert(key, Last(chain), page);
  table_.Unhold(Last(chain));
  chain.push_back(id);
  return id;
}

void CacheTier::Shrink(Chain& chain, int64_t size) {
  if (size >= std::ssize(chain)) return;
  const EntryId before = chain.back();
  chain.resize(size);
  table_.Hold(Last(chain));
  table_.Unhold(before);
}

void CacheTier::Finish(Chain& chain) {
  table_.Use(chain);
  Shrink(chain, 0);
}

Chain CacheTier::Share(const Chain& chain) {
  table_.Hold(Last(chain));
  return chain;
}

void CacheTier::Announce(EntryId id) {
  if (feed_.enabled()) Report(CacheEvent::Kind::kStored, id);
}

std::vector<EntryId> CacheTier::EvictFor(int64_t pages) {
  return table_.Evict(
      table_.Shortfall(pages, pool_.free_pages(), /*keep_runs=*/name_ == Tier::kHost));
}

void CacheTier::Free(absl::Span<const EntryId> removed) {
  std::vector<PageId> pages;
  pages.reserve(removed.size());
  for (const EntryId id : removed) {
    pages.push_back(table_[id].page);
    if (feed_.enabled()) Report(CacheEvent::Kind::kRemoved, id);
  }
  allocator().Release(pages).IgnoreError();
}

void CacheTier::Report(CacheEvent::Kind kind, EntryId id) {
  CacheEvent event = {kind, name_, table_[id].key(), std::nullopt};
  if (const EntryId parent = table_[id].parent(); parent != kNoEntry) {
    event.parent = table_[parent].key();
  }
  feed_.Add(event);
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
