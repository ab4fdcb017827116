#pragma once

#include <cstdint>
#include <memory>

#include "absl/time/time.h"
#include "kvtier/page_store.h"

namespace kvtier {

// The tier below the host. Pages go to it in the background once they have been backed up, and
// come back through StartPrefetch. A store that is slow, full or down costs only misses. Each
// layer group has these bounds for itself.
struct StorageOptions {
  // None by default. It needs a kPageMajor host pool, and may serve several caches. It is called
  // on the cache's own threads, and must not call the cache or own one of its handles.
  std::shared_ptr<PageStore> store{};
  // How many pages may wait for each store of a stack; more are dropped. Waiting holds no page. 0
  // stands for twice the host pool's pages.
  int64_t max_queued_pages = 0;
  // How many fetched host pages all prefetches may hold until they are expedited or taken. At this
  // quota a fetch waits for room. 0 stands for half the host pool.
  int64_t max_prefetch_pages = 0;
  // For each call to a store. At most an hour.
  absl::Duration timeout = absl::Seconds(10);
  // How many reads each store of a stack is given at a time, up to 64. Requests share a read.
  int fetch_threads = 2;
};

}  // namespace kvtier
