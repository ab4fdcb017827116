#include "index/joint_evictor.h"

#include <algorithm>
#include <cassert>

#include "core/status.h"

namespace kvtier::internal {

absl::StatusOr<std::unique_ptr<JointEvictor>> JointEvictor::Create(int64_t device_pages,
                                                                   int64_t host_pages,
                                                                   int page_size,
                                                                   EvictionPolicy policy) {
  const int64_t pages = device_pages + host_pages;
  KVTIER_RETURN_IF_ERROR(
      CheckRange("the sum of device and host pages", pages, 1, EntryTable::kMaxCapacity));
  KVTIER_ASSIGN_OR_RETURN(EntryTable joint, EntryTable::Create(pages, page_size, policy));
  return std::unique_ptr<JointEvictor>(
      new JointEvictor(std::move(joint), device_pages, host_pages));
}

void JointEvictor::OnDeviceInsertion(const EntryTable& device, absl::Span<const EntryId> added) {
  std::vector<EntryId> inserted;
  for (const EntryId id : added) {
    const PageKey& key = device[id].key();
    EntryId own = joint_.Find(key);
    if (own != kNoEntry) {
      joint_.Hold(own);
      SetSurplus(key, true);
    } else {
      // It also has the keys of pages that were lost before their descendants.
      if (joint_.size() == std::ssize(joint_of_device_) + std::ssize(pages_)) EvictFromJoint();
      const EntryId parent = device[id].parent();
      joint_.Insert(parent == kNoEntry ? kNoEntry : joint_of_device_[parent], {key}, {kNoPage},
                    /*write=*/0, joint_.generation(), inserted);
      own = inserted.back();
    }
    joint_of_device_[id] = own;
  }
}

void JointEvictor::OnDeviceRemoval(absl::Span<const EntryId> removed) {
  for (const EntryId id : removed) {
    const EntryId own = joint_of_device_[id];
    if (joint_.Unhold(own) == own) continue;
    SetSurplus(joint_[own].key(), false);
    Prune(own, kNoEntry);
  }
}

void JointEvictor::Use(absl::Span<const PageKey> keys) {
  std::vector<EntryId> chain;
  joint_.FindRun(keys, chain);
  if (chain.empty()) return;
  joint_.Hold(chain.back());
  joint_.Use(chain);
  joint_.Unhold(chain.back());
}

void JointEvictor::UseWindows(absl::Span<const PageKey> keys, absl::Span<const uint64_t> digests,
                              int64_t window) {
  const EntryTable::Found found = joint_.FindFew(keys, digests);
  for (const EntryId id : found.entries) joint_.Hold(id);
  joint_.UseWindows(digests, found, window);
  for (const EntryId id : found.entries) joint_.Unhold(id);
}

void JointEvictor::KeepUntilStored(int64_t pages, const FenceSet& stores) {
  FirstUnstored();
  unstored_.push_back({insertions_ - pages, {stores.begin(), stores.end()}});
}

int64_t JointEvictor::FirstUnstored() {
  const int64_t earliest = insertions_ - std::ssize(pages_) / 4;
  const auto has_ended = [](const FencePtr& store) { return store->Reached().value_or(true); };
  while (!unstored_.empty() && ((unstored_.size() > 1 && unstored_[1].begin <= earliest) ||
                                std::ranges::all_of(unstored_.front().stores, has_ended))) {
    unstored_.pop_front();
  }
  return unstored_.empty() ? insertions_ : std::max(earliest, unstored_.front().begin);
}

void JointEvictor::AddCandidate(EntryId id) {
  pages_[id].is_candidate = true;
  const EntryId own = joint_.Find((*host_)[id].key());
  if (own == kNoEntry || joint_[own].held()) surplus_.insert(Rank(id));
}

void JointEvictor::RemoveCandidate(EntryId id) {
  pages_[id].is_candidate = false;
  surplus_.erase(Rank(id));
}

EntryId JointEvictor::PopVictim() {
  const int64_t unstored = FirstUnstored();
  while ((surplus_.empty() || surplus_.begin()->first >= unstored) && joint_.evictable() > 0) {
    EvictFromJoint();
  }
  assert(!surplus_.empty());
  const EntryId victim = surplus_.begin()->second;
  RemoveCandidate(victim);
  return victim;
}

void JointEvictor::OnErase(EntryId id) { Prune(joint_.Find((*host_)[id].key()), id); }

void JointEvictor::SetSurplus(const PageKey& key, bool is_surplus) {
  const EntryId id = host_->Find(key);
  if (id == kNoEntry || !pages_[id].is_candidate) return;
  is_surplus ? void(surplus_.insert(Rank(id))) : void(surplus_.erase(Rank(id)));
}

void JointEvictor::EvictFromJoint() { SetSurplus(joint_[joint_.Evict(1).front()].key(), true); }

void JointEvictor::Prune(EntryId joint_id, EntryId leaving) {
  for (; joint_id != kNoEntry && !joint_[joint_id].held() && !joint_[joint_id].has_children();
       joint_id = joint_[joint_id].parent()) {
    const EntryId copy = host_->Find(joint_[joint_id].key());
    if (copy != kNoEntry && copy != leaving) return;
    joint_.Erase(joint_id);
  }
}

}  // namespace kvtier::internal
