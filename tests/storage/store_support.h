#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "kvtier/stores.h"
#include "storage/built_in_store.h"
#include "storage/redis_server.h"
#include "support/status_matchers.h"

#define SKIP_WITHOUT_VALKEY() \
  if (const std::string why = ::kvtier::test::WhyNoValkey(); !why.empty()) GTEST_SKIP() << why
#define SKIP_WITHOUT_TWEMPROXY() \
  if (const std::string why = ::kvtier::test::Twemproxy::WhyNot(); !why.empty()) GTEST_SKIP() << why

namespace kvtier::test {

inline constexpr int64_t kPage = 72 * kKiB;
// The smallest that takes direct I/O.
inline constexpr int64_t kDiskPage = 64 * kKiB;

using Keys = std::vector<std::string>;
using Results = std::vector<absl::Status>;
using Store = std::shared_ptr<PageStore>;

// A deadline that no working store reaches.
inline absl::Time Ample() { return absl::Now() + absl::Seconds(120); }

// PREFIX0, PREFIX1 and so on.
Keys MakeKeys(int count, const std::string& prefix = "key");

// Random bytes, at most 8 MiB, that depend on the key and the version.
std::string_view ContentOf(const std::string& key, int64_t bytes, int version = 0);

// Pages filled with 0xEE, each `offset` bytes past a 4 KiB boundary, with guard bytes round it.
class Pages {
 public:
  Pages(size_t count, int64_t page_bytes, int offset = 0);

  absl::Span<std::byte> operator[](size_t i) { return {first_ + i * stride_, page_bytes_}; }
  std::string_view text(size_t i) const;
  bool GuardsAreIntact() const;

  std::vector<PageStore::Read> Reads(const Keys& keys);
  // Fills the pages with the keys' content.
  std::vector<PageStore::Write> Writes(const Keys& keys, int version = 0);

 private:
  size_t count_;
  size_t page_bytes_;
  size_t stride_;
  std::string memory_;
  std::byte* first_;
};

// A letter for each result: + OK, - NotFound, D DeadlineExceeded, F full, I InvalidArgument,
// U Unavailable, A Aborted, and ? for the rest.
std::string Letters(const Results& results);
inline std::string All(char letter, size_t count) { return std::string(count, letter); }

struct CallOptions {
  int version = 0;
  int offset = 0;
  absl::Duration timeout = absl::Seconds(120);
};

// These return Letters. Get gives X for a hit whose bytes are not that version's.
std::string Put(const Store& store, const Keys& keys, int64_t bytes, CallOptions options = {});
std::string Get(const Store& store, const Keys& keys, int64_t bytes, CallOptions options = {});
std::string Contains(const Store& store, const Keys& keys);
std::string Erase(const Store& store, const Keys& keys);
std::string Claim(const Store& store, const Keys& keys, absl::Duration lease = absl::Hours(1));
void Unclaim(const Store& store, const Keys& keys);

inline internal::BuiltInStore& BuiltIn(const Store& store) {
  return dynamic_cast<internal::BuiltInStore&>(*store);
}

// Opens a Valkey store on which a loaded machine does not look like a dead server.
inline Store OpenPatient(const std::string& url, const std::string& options = "") {
  return Must(OpenStore(url + "?timeout=60s&" + options));
}

// A store as an engine would write one.
class MemoryStore : public PageStore {
 public:
  // Runs before each write, and may fail it or throw.
  std::function<absl::Status(std::string_view key)> before_write;

 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override;
  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override;
  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override;
  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override;

  std::mutex mutex_;
  std::map<std::string, std::string, std::less<>> pages_;
};

// Collects the library's messages while it lives.
class CapturedLog {
 public:
  CapturedLog();
  ~CapturedLog();
  const std::string& text() const { return text_; }
  const std::string& warnings() const { return warnings_; }

 private:
  std::string text_;
  std::string warnings_;
};

// One cluster for all tests, which keep apart by prefix and leave it whole.
RedisCluster& SharedCluster();

}  // namespace kvtier::test
