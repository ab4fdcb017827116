#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "server/service/pins.h"
#include "tier/spare_chains.h"

namespace kvtier::internal {

// The keys of one call.
struct KeyList {
  absl::Span<const PageKey> keys;
  // They form no chain.
  bool each = false;
  std::optional<PageKey> parent{};
};

struct Reserved {
  std::vector<EntryId> entries;
  std::vector<PageId> pages;
  std::vector<int32_t> positions;
  int64_t unplaced = 0;
  std::vector<PageKey> evicted;
};

// One attachment's holds and reservations in one pool, within its share. It trusts no entry that it
// is given, and a call that fails changes nothing. Dropping it lets go of nothing, since a copy may
// still be running. The tier's lock guards it.
class Account {
 public:
  Account(PageTier& tier, SpareChains& spares, int64_t share)
      : tier_(tier), spares_(spares), share_(share), pins_(tier) {}

  int64_t pages() const { return pins_.pages(); }

  // The leading keys' entries, or else one for each key, kNoEntry for a miss.
  std::vector<EntryId> Hold(const KeyList& list);
  absl::Status Release(absl::Span<const EntryId> entries);
  absl::StatusOr<Reserved> Reserve(const KeyList& list);
  absl::Status EndReservations(absl::Span<const EntryId> entries, bool written);
  // Releases and abandons all.
  void Close();

 private:
  struct Cell {
    uint32_t holds : 31 = 0;
    bool reserved : 1 = false;
  };

  bool Knows(EntryId id) const { return id >= 0 && id < std::ssize(cells_); }
  Cell& CellOf(EntryId id);
  // How many of the keys, whose entries are `found`, can be reserved within the share.
  size_t Affordable(const KeyList& list, absl::Span<const EntryId> found);
  void NoteEvicted(absl::Span<const EntryId> victims, Reserved& result) const;
  // Returns how many of the run's keys have a page now.
  int64_t ReserveRun(absl::Span<const PageKey> keys, const std::optional<PageKey>& parent,
                     int32_t position, Reserved& result);

  PageTier& tier_;
  SpareChains& spares_;
  const int64_t share_;
  Pins pins_;
  // By entry.
  std::vector<Cell> cells_;
  int64_t holds_ = 0;
};

}  // namespace kvtier::internal
