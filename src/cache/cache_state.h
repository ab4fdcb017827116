#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "cache/cache_tier.h"
#include "tier/event_feed.h"
#include "cache/shared_pages.h"
#include "cache/storage_tier.h"
#include "cache/transfer_monitor.h"
#include "core/access.h"
#include "core/arithmetic.h"
#include "kvtier/cache_ops.h"
#include "kvtier/kv_cache.h"
#include "runtime/backend.h"

namespace kvtier::internal {

class SequenceState;
class StepState;

// Steps that were dropped while their stream was being captured, when no event can mark their end.
// They keep the cache alive, so it is the KvCache handles that own the list.
using DeferredSteps = std::vector<std::shared_ptr<StepState>>;

// What a KvCache and all its handles share.
struct CacheState : std::enable_shared_from_this<CacheState> {
  // The parts whose creation can fail.
  struct Parts {
    TransferEngine engine;
    CacheOps ops;
    OwnedStream backup_gate;
    OwnedStream load_gate;
    PageHasher hasher;
    EntryTable device_table;
    EntryTable host_table;
  };

  CacheState(Parts parts, const KvCacheOptions& options);

  // The pages that `tokens` take, the last one perhaps in part.
  int64_t PagesFor(int64_t tokens) const { return DivideUp(tokens, page_size); }

  // The point behind what `stream` holds, for callers that cannot report an error. If none can be
  // recorded, this waits for the stream instead and returns null.
  EventPtr RecordOrWait(Stream stream);

  const TransferEngine engine;
  const CacheOps ops;
  Backend& backend;
  // A transfer runs behind the stream that it is given. These hold only the waits that transfers
  // need, so that neither they nor the caller's stream wait for each other's business.
  const OwnedStream backup_gate;
  const OwnedStream load_gate;
  const std::shared_ptr<TransferMonitor> monitor = std::make_shared<TransferMonitor>();
  const int64_t page_size;
  const BackupPolicy backup_policy;

  // Guards all below, and the state of every sequence and step.
  std::mutex mutex;
  ModelIdentity identity;
  PageHasher hasher;
  // Counts changes of the weights version.
  int64_t epoch = 0;
  EventFeed feed;
  CacheTier device;
  CacheTier host;
  SharedPages shared_pages;
  std::weak_ptr<DeferredSteps> deferred_steps;
  // Oldest first.
  std::list<SequenceState*> sequences;

  int64_t requests = 0;
  int64_t input_tokens = 0;
  Hit hits;
  int64_t dropped_backups = 0;

  // Null without a store. Last, so that its threads end before the rest is destroyed.
  std::unique_ptr<StorageTier> storage;
};

inline EventPtr EndOf(const Transfer& transfer) {
  const Event end = transfer;
  return Access::Impl(end);
}

}  // namespace kvtier::internal
