// An engine in a process of its own: kvtier-server-worker SOCKET DEVICE. It backs up conversation
// 1 from two ranks and says so, and then backs up conversation 2 over and over until it is killed.

#include <cstdio>

#include "server/shard.h"

int main(int argc, char** argv) try {
  using namespace kvtier;        // NOLINT(google-build-using-namespace)
  using namespace kvtier::test;  // NOLINT(google-build-using-namespace)
  if (argc != 3) return 2;
  const Device device = Must(Device::Open(argv[2]));
  const HostCache cache =
      Must(HostCache::Connect(argv[1], {2 * Shard::kBytes}, {.timeout = kPatient}));
  const Shard shards[] = {{device, cache, 0}, {device, cache, 1}};
  const HostReservation fresh = Must(cache.Reserve(Topic(1, Shard::kPages)));
  for (const int rank : {0, 1}) {
    shards[rank].Fill(rank);
    Must(Must(shards[rank].Backup(fresh.pages)).Await());
  }
  Must(cache.Publish(fresh.keys));

  const HostReservation endless = Must(cache.Reserve(Topic(2, Shard::kPages)));
  for (int queued = 0;; ++queued) {
    Must(shards[0].Backup(endless.pages));
    if (queued == 100 && (std::puts("published") < 0 || std::fflush(stdout) != 0)) return 1;
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
