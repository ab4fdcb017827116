#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/fence.h"
#include "index/entry_table.h"

namespace kvtier::internal {

// The evictor of a host tier that is one cache with its device tier. The host's entries stand
// alone, so that any can leave. Their order comes from the *joint* table, which has the keys of
// both tiers under one policy and one history, and holds those that the device has.
//
// A candidate is *surplus* if the device has its page too, or the joint table lacks it. Those leave
// first, oldest first. Every other candidate has an evictable entry in the joint table.
//
// It only listens to the device, which therefore never depends on the host.
class JointEvictor final : public Evictor {
 public:
  static absl::StatusOr<std::unique_ptr<JointEvictor>> Create(int64_t device_pages,
                                                              int64_t host_pages, int page_size,
                                                              EvictionPolicy policy);
  // The table that it serves, before that has an entry.
  void Serve(const EntryTable& host) { host_ = &host; }

  // Parents come first, and leave last.
  void OnDeviceInsertion(const EntryTable& device, absl::Span<const EntryId> added);
  void OnDeviceRemoval(absl::Span<const EntryId> removed);
  // A request has ended. As EntryTable's, for its pages in either tier.
  void Use(absl::Span<const PageKey> keys);
  void UseWindows(absl::Span<const PageKey> keys, absl::Span<const uint64_t> digests,
                  int64_t window);
  // The host's newest `pages` leave last until `stores` have ended, but so does no more than a
  // quarter of the host.
  void KeepUntilStored(int64_t pages, const FenceSet& stores);

  void OnInsert(const NewEntry& entry) override { pages_[entry.id] = {.serial = insertions_++}; }
  void OnUse(const ChainUse& /*use*/) override {}
  void OnGroupsUse(absl::Span<const uint64_t> /*digests*/,
                   absl::Span<const GroupUse> /*groups*/) override {}
  void AddCandidate(EntryId id) override;
  void RemoveCandidate(EntryId id) override;
  EntryId PopVictim() override;
  void OnErase(EntryId id) override;

 private:
  struct Page {
    int64_t serial = 0;
    bool is_candidate = false;
  };
  // The pages from serial `begin` on, which wait for `stores`.
  struct Unstored {
    int64_t begin;
    std::vector<FencePtr> stores;
  };

  JointEvictor(EntryTable joint, int64_t device_pages, int64_t host_pages)
      : joint_(std::move(joint)), joint_of_device_(device_pages), pages_(host_pages) {}

  std::pair<int64_t, EntryId> Rank(EntryId id) const { return {pages_[id].serial, id}; }
  // Of the host's page for `key`, if that is a candidate.
  void SetSurplus(const PageKey& key, bool is_surplus);
  void EvictFromJoint();
  // Erases the joint entry and its ancestors, as far as no tier has them or their descendants. The
  // host's entry `leaving` counts as gone.
  void Prune(EntryId joint_id, EntryId leaving);
  // The serial from which on pages may still wait for a store.
  int64_t FirstUnstored();

  EntryTable joint_;
  const EntryTable* host_ = nullptr;
  // By the device's entry, and by the host's.
  std::vector<EntryId> joint_of_device_;
  std::vector<Page> pages_;
  std::set<std::pair<int64_t, EntryId>> surplus_;
  std::deque<Unstored> unstored_;
  int64_t insertions_ = 0;
};

}  // namespace kvtier::internal
