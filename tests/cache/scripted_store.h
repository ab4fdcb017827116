#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "kvtier/page_store.h"

namespace kvtier::test {

// A store in memory whose reads and writes a test can watch, hold up or fail.
class ScriptedStore : public PageStore {
 public:
  // Each runs before a page is read or written, and may fail that or throw. Set them while the
  // store is idle. A read that fails leaves 0xEE in its page.
  std::function<absl::Status(std::string_view key)> before_get;
  std::function<absl::Status(std::string_view key)> before_put;
  // Runs before each look-up.
  std::function<void()> before_contains;
  // Past so many pages, the least recently used goes. Of one call's pages the first is the newest.
  size_t capacity = SIZE_MAX;

  int64_t size() const {
    const std::lock_guard lock(mutex_);
    return std::ssize(pages_);
  }

  // The memory of each page that was read or written.
  std::vector<absl::Span<const std::byte>> buffers() const {
    const std::lock_guard lock(mutex_);
    return buffers_;
  }

 private:
  void DoContains(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
                  absl::Span<absl::Status> results) override {
    if (before_contains) before_contains();
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      results[i] = pages_.contains(keys[i]) ? absl::OkStatus() : absl::NotFoundError("absent");
    }
    for (size_t i = keys.size(); i-- > 0;) {
      if (results[i].ok()) Use(keys[i]);
    }
  }

  void DoGet(absl::Span<const Read> reads, absl::Time /*deadline*/,
             absl::Span<absl::Status> results) override {
    for (size_t i = 0; i < reads.size(); ++i) {
      std::fill(reads[i].page.begin(), reads[i].page.end(), std::byte{0xEE});
      results[i] = before_get ? before_get(reads[i].key) : absl::OkStatus();
      const std::lock_guard lock(mutex_);
      buffers_.emplace_back(reads[i].page);
      const auto found = pages_.find(reads[i].key);
      if (found == pages_.end()) results[i] = absl::NotFoundError("absent");
      if (results[i].ok())
        std::copy(found->second.begin(), found->second.end(), reads[i].page.begin());
    }
  }

  void DoPut(absl::Span<const Write> writes, absl::Time /*deadline*/,
             absl::Span<absl::Status> results) override {
    for (size_t i = 0; i < writes.size(); ++i) {
      results[i] = before_put ? before_put(writes[i].key) : absl::OkStatus();
      if (!results[i].ok()) continue;
      const std::lock_guard lock(mutex_);
      buffers_.push_back(writes[i].page);
      pages_[std::string(writes[i].key)].assign(writes[i].page.begin(), writes[i].page.end());
    }
    const std::lock_guard lock(mutex_);
    for (size_t i = writes.size(); i-- > 0;) {
      if (results[i].ok()) Use(writes[i].key);
    }
    while (pages_.size() > capacity) {
      pages_.erase(by_age_.front());
      by_age_.pop_front();
    }
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time /*deadline*/,
               absl::Span<absl::Status> results) override {
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < keys.size(); ++i) {
      pages_.erase(std::string(keys[i]));
      results[i] = absl::OkStatus();
    }
  }

  void Use(std::string_view key) {
    if (capacity == SIZE_MAX) return;
    std::erase(by_age_, key);
    by_age_.emplace_back(key);
  }

  mutable std::mutex mutex_;
  std::deque<std::string> by_age_;
  std::map<std::string, std::vector<std::byte>, std::less<>> pages_;
  std::vector<absl::Span<const std::byte>> buffers_;
};

}  // namespace kvtier::test
