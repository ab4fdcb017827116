#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "index/evictor.h"

namespace kvtier::internal {

// Evicts first the candidates that are marked as *surplus*, and leaves the others to a policy,
// which hears of every insertion and use all the same.
class SurplusEvictor final : public Evictor {
 public:
  SurplusEvictor(std::unique_ptr<Evictor> policy, int64_t capacity)
      : policy_(std::move(policy)), pages_(capacity) {}

  // The mark lasts until the entry leaves.
  void SetSurplus(EntryId id, bool is_surplus) {
    if (pages_[id].is_surplus == is_surplus) return;
    const bool is_candidate = pages_[id].is_candidate;
    if (is_candidate) RemoveCandidate(id);
    pages_[id].is_surplus = is_surplus;
    if (is_candidate) AddCandidate(id);
  }

  void OnInsert(const NewEntry& entry) override {
    pages_[entry.id] = {};
    policy_->OnInsert(entry);
  }
  void OnUse(const ChainUse& use) override { policy_->OnUse(use); }
  void OnGroupsUse(absl::Span<const uint64_t> digests, absl::Span<const GroupUse> groups) override {
    policy_->OnGroupsUse(digests, groups);
  }
  void OnReturn(absl::Span<const uint64_t> digests, const GroupUse& chain) override {
    policy_->OnReturn(digests, chain);
  }

  void AddCandidate(EntryId id) override {
    pages_[id].is_candidate = true;
    if (!pages_[id].is_surplus) return policy_->AddCandidate(id);
    pages_[id].place = surplus_.size();
    surplus_.push_back(id);
  }

  void RemoveCandidate(EntryId id) override {
    pages_[id].is_candidate = false;
    if (!pages_[id].is_surplus) return policy_->RemoveCandidate(id);
    surplus_[pages_[id].place] = surplus_.back();
    pages_[surplus_.back()].place = pages_[id].place;
    surplus_.pop_back();
  }

  // The newest goes first. That is mostly the last victim's parent, so pages are freed in runs.
  EntryId PopVictim() override {
    if (surplus_.empty()) {
      const EntryId victim = policy_->PopVictim();
      pages_[victim].is_candidate = false;
      return victim;
    }
    const EntryId victim = surplus_.back();
    RemoveCandidate(victim);
    policy_->OnErase(victim);
    return victim;
  }

  void OnErase(EntryId id) override { policy_->OnErase(id); }

 private:
  struct Page {
    // Among the surplus candidates.
    uint32_t place : 30 = 0;
    bool is_surplus : 1 = false;
    bool is_candidate : 1 = false;
  };

  const std::unique_ptr<Evictor> policy_;
  std::vector<Page> pages_;
  std::vector<EntryId> surplus_;
};

}  // namespace kvtier::internal
