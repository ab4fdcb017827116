#include "cache/demotion.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "cache/backup_batch.h"

namespace kvtier::internal {
namespace {

// The reserve is this part of the device. It is refilled in batches, each of which a step can take
// without waiting for the later ones.
constexpr int64_t kPagesPerReservePage = 16;
constexpr int64_t kBatchesPerReserve = 4;
constexpr int64_t kMaxDemotionBytes = 256 * kMiB;

// With the ancestors that the host lacks.
void WriteBack(GroupTiers& group, absl::Span<const EntryId> victims) {
  const PageTier& device = group.device();
  PageTier& host = group.host();
  BackupBatch backup(group);
  absl::flat_hash_set<EntryId> unplaced;
  for (const EntryId victim : victims) {
    if (!unplaced.contains(victim)) {
      const EntryId copy = host.table().Find(device[victim].key());
      if (copy != kNoEntry && host[copy].state() != EntryTable::State::kAbandoned) continue;
      std::vector<EntryId> path;
      for (EntryId id = victim; id != kNoEntry; id = device[id].parent()) path.push_back(id);
      std::ranges::reverse(path);
      const std::vector<PageKey> keys = device.KeysOf(path);
      const int64_t present = host.CountRun(keys);
      const Claim& claim =
          backup.Add(KeyRun::Of(keys, present, std::ssize(keys), group.generation()),
                     absl::MakeSpan(path).subspan(present), BackupBatch::Displace::kCopy);
      host.Use(claim.entries());
      unplaced.insert(path.begin() + claim.end(), path.end());
    }
    if (unplaced.contains(victim)) group.CountDroppedBackups(1);
  }
  backup.StartOrDrop();
}

// Returns how many leading `sources` the host has or has found room for.
int64_t AddAlone(GroupTiers& group, absl::Span<const EntryId> sources, BackupBatch& backup,
                 int64_t& copied) {
  const std::vector<PageKey> keys = group.device().KeysOf(sources);
  const Claim& claim = backup.Add(KeyRun::Of(keys, 0, std::ssize(keys), group.generation()),
                                  sources, BackupBatch::Displace::kCopy);
  copied += std::ssize(claim.entries());
  group.device().MarkBackedUp(sources.first(claim.end()));
  return claim.end();
}

// Those that the stores have not been offered or have missed, each after its parent.
std::vector<EntryId> UnstoredAncestors(GroupTiers& group, absl::Span<const EntryId> victims) {
  const PageTier& device = group.device();
  absl::flat_hash_set<EntryId> seen(victims.begin(), victims.end());
  std::vector<EntryId> ancestors;
  for (const EntryId victim : victims) {
    const int64_t first = std::ssize(ancestors);
    for (EntryId id = device[victim].parent(); id != kNoEntry && seen.insert(id).second;
         id = device[id].parent()) {
      if (!group.HasGoneBefore(id)) ancestors.push_back(id);
    }
    std::reverse(ancestors.begin() + first, ancestors.end());
  }
  return ancestors;
}

// The victims go alone, but a store has no use for them without their ancestors.
void MoveToHost(GroupTiers& group, absl::Span<const EntryId> victims) {
  // Parents first, in case the host has no room for all.
  const std::vector<EntryId> sources(victims.rbegin(), victims.rend());
  BackupBatch backup(group);
  int64_t copied = 0;
  group.CountDroppedBackups(std::ssize(sources) - AddAlone(group, sources, backup, copied));
  const StoreWriter& writer = group.host_tier().writer();
  if (!writer.enabled()) return backup.StartOrDrop();

  AddAlone(group, UnstoredAncestors(group, victims), backup, copied);
  backup.StartOrDrop();
  FenceSet stores;
  writer.CollectEnds(stores);
  if (copied > 0) group.joint()->KeepUntilStored(copied, stores);
}

}  // namespace

void Demote(GroupTiers& group, absl::Span<const EntryId> victims) {
  if (group.backup_policy() == BackupPolicy::kWriteBack) WriteBack(group, victims);
  if (group.backup_policy() == BackupPolicy::kExclusive) MoveToHost(group, victims);
}

void DemoteAhead(GroupTiers& group, int64_t wanted) {
  if (group.backup_policy() != BackupPolicy::kExclusive) return;
  PageTier& device = group.device();
  const int64_t reserve = device.pages() / kPagesPerReservePage;
  const int64_t batch =
      std::max<int64_t>(1, std::min(reserve / kBatchesPerReserve,
                                    kMaxDemotionBytes / group.spec().geometry.page_bytes()));
  const int64_t least = std::max(reserve - batch + 1, std::min(wanted, device.pages() / 2));
  while (device.unused() < std::min(least, device.available())) {
    device.Vacate(std::min(batch, device.available() - device.unused()),
                  [&](absl::Span<const EntryId> victims) { MoveToHost(group, victims); });
  }
}

}  // namespace kvtier::internal
