#include "server/client/ledger.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "tier/key_checks.h"

namespace kvtier::internal {

void Ledger::Add(std::vector<PageKey> keys, std::vector<int32_t> entries) {
  if (keys.empty()) return;
  const PageKey last = keys.back();
  batches_.emplace(last, Batch{std::move(keys), std::move(entries)});
}

void Ledger::FileBatches() {
  for (const auto& [last, batch] : std::exchange(batches_, {})) {
    for (size_t i = 0; i < batch.keys.size(); ++i) {
      Line& line = lines_[batch.keys[i]];
      line.entry = batch.entries[i];
      ++line.live;
    }
  }
}

absl::StatusOr<std::vector<int32_t>> Ledger::Remove(absl::Span<const PageKey> keys,
                                                    const char* is_not) {
  if (keys.empty()) return std::vector<int32_t>();
  const auto [first, end] = batches_.equal_range(keys.back());
  const auto whole = std::find_if(first, end, [&](const auto& batch) {
    const std::vector<PageKey>& own = batch.second.keys;
    return own.size() == keys.size() &&
           std::memcmp(own.data(), keys.data(), keys.size() * sizeof(PageKey)) == 0;
  });
  if (whole != end && stale_ == 0) return std::move(batches_.extract(whole).mapped().entries);

  FileBatches();
  // Each count that has been lowered, so that it can be raised again.
  std::vector<int64_t*> lowered;
  std::vector<int32_t> entries;
  for (size_t i = 0; i < keys.size(); ++i) {
    const auto found = lines_.find(keys[i]);
    if (found == lines_.end() || found->second.live + found->second.stale == 0) {
      for (int64_t* count : lowered) ++*count;
      return BadKey(keys, i, is_not);
    }
    Line& line = found->second;
    if (line.stale == 0) entries.push_back(line.entry);
    --*lowered.emplace_back(line.stale > 0 ? &line.stale : &line.live);
  }
  stale_ -= std::ssize(keys) - std::ssize(entries);
  for (const PageKey& key : keys) {
    const auto found = lines_.find(key);
    if (found != lines_.end() && found->second.live + found->second.stale == 0) lines_.erase(found);
  }
  return entries;
}

void Ledger::MakeAllStale() {
  FileBatches();
  for (auto& [key, line] : lines_) {
    stale_ += line.live;
    line.stale += std::exchange(line.live, 0);
  }
}

size_t Ledger::CountFresh(absl::Span<const PageKey> keys) const {
  if (stale_ == 0) return keys.size();
  const auto is_stale = [&](const PageKey& key) {
    const auto found = lines_.find(key);
    return found != lines_.end() && found->second.stale > 0;
  };
  return std::ranges::find_if(keys, is_stale) - keys.begin();
}

}  // namespace kvtier::internal
