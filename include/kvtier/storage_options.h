#pragma once

#include <cstdint>
#include <memory>

#include "absl/time/time.h"
#include "kvtier/page_store.h"

namespace kvtier {

// The tier below the host. Pages go to it in the background once they have been backed up, and
// come back through StartPrefetch. A store that is slow, full or down costs only misses. Each
// layer group has these bounds and threads for itself.
//
// Each store of a stack has its own queue, deadlines and health, so one that hangs holds up no
// other. A failing store is logged at most once a minute.
//
// Waiting pages share a call, and up to four calls are in flight, so a distant store keeps up if it
// has the bandwidth. They hold about half of the host at most, or two requests for each store if
// that is more. A page that a store lists is not written again, and in the built-in stores caches
// with equal keys write it once between them. When a request ends its pages are offered again,
// unless the queue would be over half full: that keeps a prefix as long as its continuation, and
// repairs failed writes. A prefix that is longer than a whole store is written anew each time.
struct StorageOptions {
  // None by default. It needs a kPageMajor or kPacked host pool, and may serve several caches. It
  // is called on the cache's own threads, and must not call the cache or own one of its handles.
  std::shared_ptr<PageStore> store{};
  // How many pages may wait for each store of a stack; more are dropped. Waiting holds no page, and
  // takes about 60 bytes. 0 stands for twice the host pool's pages.
  int64_t max_queued_pages = 0;
  // How many fetched host pages all prefetches may hold until they are expedited or taken. At this
  // quota a fetch waits for room. 0 stands for half the host pool.
  int64_t max_prefetch_pages = 0;
  // For each call to a store. At most an hour.
  absl::Duration timeout = absl::Seconds(10);
  // How many reads each store of a stack is given at a time, up to 64. Requests share a read, of
  // up to 64 MiB.
  int fetch_threads = 2;
};

}  // namespace kvtier
