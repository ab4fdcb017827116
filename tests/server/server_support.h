#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/clock.h"
#include "kvtier/host_cache.h"
#include "kvtier/host_cache_server.h"
#include "storage/temp_directory.h"
#include "support/devices.h"

namespace kvtier::test {

using PageKeys = std::vector<PageKey>;

inline constexpr int64_t kPageBytes = 4 * kKiB;
// So that a busy machine makes no misses.
inline constexpr absl::Duration kPatient = absl::Seconds(60);

// Pages `begin` to `end - 1` of conversation `topic`.
inline PageKeys Topic(int topic, int end, int begin = 0) {
  PageKeys keys(end - begin);
  for (int page = begin; page < end; ++page) {
    const int numbers[] = {topic, page};
    std::memcpy(keys[page - begin].bytes.data(), numbers, sizeof numbers);
  }
  return keys;
}

inline Bytes ContentOf(const PageKey& key, int64_t bytes) {
  uint64_t seed = 0;
  std::memcpy(&seed, key.bytes.data(), sizeof seed);
  return RandomBytes(bytes, seed);
}

inline Bytes BytesIn(const HostCache& cache, HostPageId id) {
  const auto page = std::reinterpret_pointer_cast<uint8_t>(Must(cache.Page(id)));
  return {page.get(), page.get() + cache.page_bytes()};
}

inline void Fill(const HostCache& cache, const HostReservation& fresh) {
  for (size_t i = 0; i < fresh.keys.size(); ++i) {
    const Bytes content = ContentOf(fresh.keys[i], cache.page_bytes());
    std::memcpy(Must(cache.Page(fresh.pages[i])).get(), content.data(), content.size());
  }
}

inline HostReservation Write(const HostCache& cache, const PageKeys& keys) {
  HostReservation fresh = Must(cache.Reserve(keys));
  Fill(cache, fresh);
  Must(cache.Publish(fresh.keys));
  return fresh;
}

// How many of `keys` are hits. A wrong byte throws.
inline int64_t Read(const HostCache& cache, const PageKeys& keys) {
  const std::vector<HostPageId> ids = Must(cache.Hold(keys));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (BytesIn(cache, ids[i]) != ContentOf(keys[i], cache.page_bytes())) {
      throw std::runtime_error("page " + std::to_string(i) + " has wrong bytes");
    }
  }
  Must(cache.Release(absl::MakeSpan(keys).first(ids.size())));
  return std::ssize(ids);
}

inline int64_t HeldPages(const HostCache& cache) {
  const PageIndexStats stats = cache.stats();
  return stats.pages - stats.free_pages - stats.evictable_pages;
}

inline bool Eventually(absl::FunctionRef<bool()> condition) {
  for (const absl::Time end = absl::Now() + kPatient; absl::Now() < end;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(2));
  }
  return false;
}

// A socket's path, and a server on it in this process once that is asked for.
class WithServer : public ::testing::Test {
 protected:
  void Start(int64_t pages, HostCacheServerOptions options = {}) {
    server_.reset();
    options.socket = socket_;
    options.bytes = pages * kPageBytes;
    server_ = Must(HostCacheServer::Start(options));
  }

  HostCache Connect(const HostCacheOptions& options = {.timeout = kPatient}) const {
    return Must(HostCache::Connect(socket_, {kPageBytes}, options));
  }

  ServerStatus Status() const { return Must(GetServerStatus(socket_, kPatient)); }
  std::string Disk() const { return "file://" + directory_ / "disk" + "?size=64MiB"; }

  const TempDirectory directory_;
  const std::string socket_ = directory_ / "socket";
  std::optional<HostCacheServer> server_;
};

}  // namespace kvtier::test
