#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/service/account.h"
#include "tier/store_fetcher.h"

namespace kvtier::internal {

// One connection's fetches, by the numbers that the client gave them. The tier's lock guards it,
// its destructor included.
class OpenFetches {
 public:
  explicit OpenFetches(StoreFetcher& fetcher) : fetcher_(fetcher) {}
  OpenFetches(const OpenFetches&) = delete;
  OpenFetches& operator=(const OpenFetches&) = delete;
  ~OpenFetches() { StopAll(); }

  // What is past the connection's bound on open fetches is left out, and so stays a miss.
  absl::Status Start(int64_t number, const KeyList& list);
  // Both ignore a number that is not open.
  void Stop(int64_t number);
  void StopAll();
  // The numbers of those that are not done.
  std::vector<int64_t> Running() const;
  // Stops those that were done some time ago, so that a stuck client keeps no pages by them.
  void Sweep(absl::Time now);

 private:
  struct Open {
    bool done() const;

    std::vector<StoreFetcher::Handle> parts;
    int64_t cost = 0;
    absl::Time end = absl::InfiniteFuture();
  };

  StoreFetcher& fetcher_;
  std::map<int64_t, Open> open_;
  int64_t cost_ = 0;
};

}  // namespace kvtier::internal
