#include "storage/store_support.h"

#include <cstring>
#include <random>

#include "kvtier/log.h"

namespace kvtier::test {
namespace {

constexpr size_t kBlock = 4096;
constexpr char kFill = '\xEE';

}  // namespace

Keys MakeKeys(int count, const std::string& prefix) {
  Keys keys;
  for (int i = 0; i < count; ++i) keys.push_back(prefix + std::to_string(i));
  return keys;
}

std::string_view ContentOf(const std::string& key, int64_t bytes, int version) {
  static const std::vector<uint64_t> noise = [] {
    std::vector<uint64_t> words(12 * kMiB / 8);
    std::generate(words.begin(), words.end(), std::mt19937_64(1));
    return words;
  }();
  const size_t start = (std::hash<std::string>()(key) + version) % (4 * kMiB);
  return {reinterpret_cast<const char*>(noise.data()) + start, static_cast<size_t>(bytes)};
}

Pages::Pages(size_t count, int64_t page_bytes, int offset)
    : count_(count),
      page_bytes_(page_bytes),
      stride_((page_bytes / kBlock + 2) * kBlock),
      memory_(count * stride_ + 3 * kBlock, kFill) {
  const auto start = reinterpret_cast<uintptr_t>(memory_.data());
  first_ = reinterpret_cast<std::byte*>(memory_.data()) + (2 * kBlock - start % kBlock) + offset;
}

std::string_view Pages::text(size_t i) const {
  return {reinterpret_cast<const char*>(first_ + i * stride_), page_bytes_};
}

bool Pages::GuardsAreIntact() const {
  const std::string guard(kBlock, kFill);
  for (size_t i = 0; i < count_; ++i) {
    const std::byte* page = first_ + i * stride_;
    if (std::memcmp(page - kBlock, guard.data(), kBlock) != 0) return false;
    if (std::memcmp(page + page_bytes_, guard.data(), kBlock) != 0) return false;
  }
  return true;
}

std::vector<PageStore::Read> Pages::Reads(const Keys& keys) {
  std::vector<PageStore::Read> reads(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) reads[i] = {keys[i], (*this)[i]};
  return reads;
}

std::vector<PageStore::Write> Pages::Writes(const Keys& keys, int version) {
  std::vector<PageStore::Write> writes(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) {
    std::memcpy((*this)[i].data(), ContentOf(keys[i], page_bytes_, version).data(), page_bytes_);
    writes[i] = {keys[i], (*this)[i]};
  }
  return writes;
}

std::string Letters(const Results& results) {
  using Code = absl::StatusCode;
  static const std::map<Code, char> kLetters = {{Code::kOk, '+'},
                                                {Code::kNotFound, '-'},
                                                {Code::kAborted, 'A'},
                                                {Code::kDeadlineExceeded, 'D'},
                                                {Code::kResourceExhausted, 'F'},
                                                {Code::kInvalidArgument, 'I'},
                                                {Code::kUnavailable, 'U'}};
  std::string letters;
  for (const absl::Status& result : results) {
    letters += kLetters.contains(result.code()) ? kLetters.at(result.code()) : '?';
  }
  return letters;
}

std::string Put(const Store& store, const Keys& keys, int64_t bytes, CallOptions options) {
  Pages pages(keys.size(), bytes, options.offset);
  const std::vector<PageStore::Write> writes = pages.Writes(keys, options.version);
  return Letters(store->Put(writes, absl::Now() + options.timeout));
}

std::string Get(const Store& store, const Keys& keys, int64_t bytes, CallOptions options) {
  Pages pages(keys.size(), bytes, options.offset);
  const std::vector<PageStore::Read> reads = pages.Reads(keys);
  std::string letters = Letters(store->Get(reads, absl::Now() + options.timeout));
  for (size_t i = 0; i < keys.size(); ++i) {
    if (letters[i] == '+' && pages.text(i) != ContentOf(keys[i], bytes, options.version)) {
      letters[i] = 'X';
    }
  }
  EXPECT_TRUE(pages.GuardsAreIntact());
  return letters;
}

std::string Contains(const Store& store, const Keys& keys) {
  return Letters(store->Contains(std::vector<std::string_view>(keys.begin(), keys.end()), Ample()));
}

std::string Claim(const Store& store, const Keys& keys, absl::Duration lease) {
  return Letters(BuiltIn(store).Claim(std::vector<std::string_view>(keys.begin(), keys.end()),
                                      lease, Ample()));
}

void Unclaim(const Store& store, const Keys& keys) {
  BuiltIn(store).Unclaim(std::vector<std::string_view>(keys.begin(), keys.end()), Ample());
}

std::string Erase(const Store& store, const Keys& keys) {
  return Letters(store->Erase(std::vector<std::string_view>(keys.begin(), keys.end()), Ample()));
}

void MemoryStore::DoContains(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
                             absl::Span<absl::Status> results) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    results[i] = pages_.contains(keys[i]) ? absl::OkStatus() : absl::NotFoundError("absent");
  }
}

void MemoryStore::DoGet(absl::Span<const Read> reads, absl::Time /*deadline*/,
                        absl::Span<absl::Status> results) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < reads.size(); ++i) {
    const auto found = pages_.find(reads[i].key);
    const bool hit = found != pages_.end() && found->second.size() == reads[i].page.size();
    if (hit) std::memcpy(reads[i].page.data(), found->second.data(), found->second.size());
    results[i] = hit ? absl::OkStatus() : absl::NotFoundError("absent");
  }
}

void MemoryStore::DoPut(absl::Span<const Write> writes, absl::Time /*deadline*/,
                        absl::Span<absl::Status> results) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < writes.size(); ++i) {
    results[i] = before_write ? before_write(writes[i].key) : absl::OkStatus();
    if (!results[i].ok()) continue;
    pages_[std::string(writes[i].key)].assign(reinterpret_cast<const char*>(writes[i].page.data()),
                                              writes[i].page.size());
  }
}

void MemoryStore::DoErase(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
                          absl::Span<absl::Status> results) {
  const std::lock_guard lock(mutex_);
  for (size_t i = 0; i < keys.size(); ++i) {
    pages_.erase(std::string(keys[i]));
    results[i] = absl::OkStatus();
  }
}

CapturedLog::CapturedLog() {
  SetLogSink(
      [this](LogLevel level, std::string_view message) {
        text_.append(message) += '\n';
        if (level == LogLevel::kWarning) warnings_.append(message) += '\n';
      },
      LogLevel::kDebug);
}

CapturedLog::~CapturedLog() { SetLogSink({}); }

RedisCluster& SharedCluster() {
  static RedisCluster cluster;
  return cluster;
}

}  // namespace kvtier::test
