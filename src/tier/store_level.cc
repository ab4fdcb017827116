#include "tier/store_level.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "core/latency.h"
#include "core/log.h"

namespace kvtier::internal {
namespace {

constexpr size_t kMaxUnreadableKeys = 4096;
constexpr absl::Duration kBetweenLogLines = absl::Minutes(1);

// What a store calls some pages of a layer group.
class StoredNames {
 public:
  StoredNames(absl::Span<const PageKey> keys, int group) : keys_(keys.begin(), keys.end()) {
    names_.reserve(keys.size());
    for (PageKey& key : keys_) {
      key.bytes.back() ^= group;
      names_.emplace_back(reinterpret_cast<const char*>(key.bytes.data()), key.bytes.size());
    }
  }

  absl::Span<const std::string_view> all() const { return names_; }

 private:
  std::vector<PageKey> keys_;
  std::vector<std::string_view> names_;
};

// Requests share a call, which may then be larger than a small store. That is no fault of the
// store: it keeps what fits, as it would have by evicting.
bool IsOverflow(absl::Span<const absl::Status> results) {
  return std::ranges::any_of(results, &absl::Status::ok) &&
         std::ranges::all_of(results, [](const absl::Status& result) {
           return result.ok() || absl::IsResourceExhausted(result);
         });
}

}  // namespace

StoreLevel::StoreLevel(PageStore& store, size_t place, PageMemory memory, absl::Duration timeout,
                       int group)
    : store_(store),
      built_in_(dynamic_cast<BuiltInStore*>(&store)),
      name_(built_in_ != nullptr ? built_in_->name() : absl::StrCat("store ", place)),
      memory_(memory),
      timeout_(timeout),
      group_(group) {}

absl::Time StoreLevel::Deadline() const {
  const MutexLock lock(mutex_);
  return std::min(absl::Now() + timeout_, closing_deadline_);
}

void StoreLevel::Close() {
  const MutexLock lock(mutex_);
  closing_deadline_ = std::min(closing_deadline_, absl::Now() + timeout_);
}

bool StoreLevel::closed() const {
  const MutexLock lock(mutex_);
  return absl::Now() >= closing_deadline_;
}

absl::Span<std::byte> StoreLevel::BytesOf(PageId page) const {
  return {memory_.base + page * memory_.page_stride, static_cast<size_t>(memory_.page_bytes)};
}

StoreLevel::Results StoreLevel::Contains(Keys keys) {
  Results results = store_.Contains(StoredNames(keys, group_).all(), Deadline());
  // Only a claim may mean that.
  for (absl::Status& result : results) {
    if (absl::IsAborted(result)) result = absl::UnknownError(result.message());
  }
  NoteHealth(Call::kRead, results);
  return results;
}

StoreLevel::Results StoreLevel::Claim(Keys keys) {
  Results results;
  if (built_in_ == nullptr) {
    results = Contains(keys);
  } else {
    results = built_in_->Claim(StoredNames(keys, group_).all(), /*lease=*/timeout_, Deadline());
    NoteHealth(Call::kRead, results);
  }
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < keys.size() && !unreadable_.empty(); ++i) {
    if (results[i].ok() && unreadable_.contains(keys[i])) results[i] = absl::NotFoundError("");
  }
  return results;
}

void StoreLevel::Unclaim(Keys keys) {
  if (built_in_ != nullptr && !keys.empty())
    built_in_->Unclaim(StoredNames(keys, group_).all(), Deadline());
}

StoreLevel::Results StoreLevel::Get(Keys keys, absl::Span<const PageId> pages) {
  const StoredNames names(keys, group_);
  std::vector<PageStore::Read> reads(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) reads[i] = {names.all()[i], BytesOf(pages[i])};
  const absl::Time start = absl::Now();
  Results results = store_.Get(reads, Deadline());
  const absl::Duration latency = absl::Now() - start;
  NoteHealth(Call::kRead, results);
  // A packed backup clears only what the slot's marks list, and a torn read leaves them wrong.
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!results[i].ok()) std::memset(reads[i].page.data(), 0, reads[i].page.size());
  }

  const MutexLock lock(mutex_);
  CountLatency(latency, get_latency_);
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!absl::IsNotFound(results[i])) continue;
    if (unreadable_.size() >= kMaxUnreadableKeys) unreadable_.clear();
    unreadable_.insert(keys[i]);
  }
  return results;
}

StoreLevel::Results StoreLevel::Put(Keys keys, absl::Span<const PageId> pages) {
  const StoredNames names(keys, group_);
  std::vector<PageStore::Write> writes(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) writes[i] = {names.all()[i], BytesOf(pages[i])};
  const absl::Time start = absl::Now();
  Results results = store_.Put(writes, Deadline());
  NoteHealth(Call::kWrite, results);

  const MutexLock lock(mutex_);
  CountLatency(absl::Now() - start, put_latency_);
  for (size_t i = 0; i < keys.size() && !unreadable_.empty(); ++i) {
    if (results[i].ok()) unreadable_.erase(keys[i]);
  }
  return results;
}

void StoreLevel::NoteHealth(Call call, const Results& results) {
  const auto error = std::ranges::find_if(results, [&](const absl::Status& result) {
    const bool is_answer = absl::IsNotFound(result) || absl::IsAborted(result);
    return !result.ok() && (call == Call::kWrite || !is_answer);
  });
  {
    const MutexLock lock(mutex_);
    const bool failed = error != results.end();
    (call == Call::kRead ? last_read_ : last_write_) =
        failed ? error->code() : absl::StatusCode::kOk;
    if (call == Call::kWrite) overflowed_ = failed && IsOverflow(results);
    if (!failed || (call == Call::kWrite && overflowed_)) return;
    ++errors_;
    last_error_ = std::string(error->message());
    if (absl::Now() < quiet_until_) return;
    quiet_until_ = absl::Now() + kBetweenLogLines;
  }
  Log(LogLevel::kWarning,
      absl::StrCat(name_, " is failing, which costs misses: ", error->message()));
}

bool StoreLevel::refuses_writes() const {
  const MutexLock lock(mutex_);
  return last_write_ != absl::StatusCode::kOk;
}

bool StoreLevel::silent() const {
  const MutexLock lock(mutex_);
  return last_read_ == absl::StatusCode::kDeadlineExceeded;
}

void StoreLevel::AddTo(StorageStats& stats) const {
  const MutexLock lock(mutex_);
  stats.levels.push_back({.name = name_,
                          .failing = last_read_ != absl::StatusCode::kOk ||
                                     (last_write_ != absl::StatusCode::kOk && !overflowed_),
                          .errors = errors_,
                          .last_error = last_error_});
  AddLatencies(put_latency_, stats.store_latency);
  AddLatencies(get_latency_, stats.fetch_latency);
}

}  // namespace kvtier::internal
