#pragma once

#include <algorithm>
#include <memory>

#include "absl/time/clock.h"
#include "server/client/client.h"

namespace kvtier::internal {

// What a HostFetch points to. It stops the fetch when dropped. Thread-safe.
class RemoteFetch {
 public:
  // No call waits for the server past `end`.
  RemoteFetch(std::shared_ptr<Client> client, int64_t number,
              absl::Time end = absl::InfiniteFuture())
      : client_(std::move(client)), number_(number), end_(end) {}
  RemoteFetch(const RemoteFetch&) = delete;
  RemoteFetch& operator=(const RemoteFetch&) = delete;
  ~RemoteFetch() { client_->StopFetch(number_, deadline()); }

  bool done() const { return client_->IsFetchDone(number_, deadline()); }

  // It polls, since a call that waited in the server would hold up the cache's other calls.
  bool Await(absl::Time deadline) const {
    constexpr absl::Duration kShortestPause = absl::Microseconds(200);
    constexpr absl::Duration kLongestPause = absl::Milliseconds(5);
    for (const absl::Time start = absl::Now(); !done();) {
      const absl::Time now = absl::Now();
      if (now >= deadline) return false;
      absl::SleepFor(
          std::min(deadline - now, std::clamp((now - start) / 16, kShortestPause, kLongestPause)));
    }
    return true;
  }

 private:
  absl::Time deadline() const { return std::min(end_, client_->deadline()); }

  const std::shared_ptr<Client> client_;
  const int64_t number_;
  const absl::Time end_;
};

}  // namespace kvtier::internal
