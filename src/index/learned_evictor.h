#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include "index/evictor.h"
#include "index/use_history.h"

namespace kvtier::internal {

// Samples the candidates, and evicts from its end the stretch that promises the fewest hits for
// the time that it would stay. docs/architecture.md has the design. Pages that were written
// together are so freed together.
//
// Pages that no use has named yet belong to a running request. They go last, until as many pages as
// the tier holds have been inserted after them, and then first. Pages of a forgotten stretch go
// first, oldest first. Once a page that a hit needs has gone, the rest of its stretch goes next.
class LearnedEvictor final : public Evictor {
 public:
  explicit LearnedEvictor(int64_t capacity);

  void OnInsert(const NewEntry& entry) override;
  void OnUse(const ChainUse& use) override;
  void OnGroupsUse(absl::Span<const uint64_t> digests, absl::Span<const GroupUse> groups) override;
  void OnReturn(absl::Span<const uint64_t> digests, const GroupUse& chain) override;
  void AddCandidate(EntryId id) override;
  void RemoveCandidate(EntryId id) override;
  EntryId PopVictim() override;
  void OnErase(EntryId /*id*/) override {}

 private:
  struct Page {
    uint32_t fingerprint = 0;
    // kNoStretch until a use names the page.
    StretchId stretch = kNoStretch;
    // The history's clock at its last use, or else at its insertion.
    uint32_t time = 0;
    // The value of `insertions_` at its own.
    uint32_t serial = 0;
    // Its place among its candidates, or -1.
    int32_t place = -1;
  };
  struct Role {
    // A page of a window, or a snapshot.
    bool alone : 1 = false;
    // A hit at its stretch's end needs it and pages of other groups, or of its window.
    bool vital : 1 = false;
    // It is worth its stretch's density, halved so many times.
    uint8_t halvings : 6 = 0;

    bool operator==(const Role&) const = default;
  };
  struct Rating {
    EntryId id;
    float density;
    uint32_t age;
  };

  void Assign(const GroupUse& group, absl::Span<const UseHistory::Piece> pieces, uint32_t now);
  std::vector<EntryId>& CandidatesLike(EntryId id) { return candidates_[roles_[id].alone]; }
  EntryId NeighbourLike(EntryId id) const;
  Rating Rate(EntryId id) const;
  void Sample();
  EntryId Choose();

  UseHistory history_;
  std::vector<Page> pages_;
  std::vector<Role> roles_;
  // The ends of chains, and the pages that stand alone, among which the former would be lost.
  std::array<std::vector<EntryId>, 2> candidates_;
  // Serves one series of evictions: any insertion or use empties it.
  std::vector<Rating> sample_;
  std::minstd_rand random_;
  uint32_t insertions_ = 0;
  // The last victim, until the next call; and its parent or neighbour, if that shares its fate.
  EntryId last_victim_ = kNoEntry;
  EntryId next_victim_ = kNoEntry;
};

}  // namespace kvtier::internal
