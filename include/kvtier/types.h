#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace kvtier {

namespace internal {
struct Access;
}

// A page's number in its pool. Token `t` of page `p` has the slot `p * page_size + t`.
using PageId = int32_t;
inline constexpr PageId kNoPage = -1;

inline constexpr int64_t kKiB = int64_t{1} << 10;
inline constexpr int64_t kMiB = int64_t{1} << 20;
inline constexpr int64_t kGiB = int64_t{1} << 30;

// A borrowed list of pages or slots, int32 or int64, in host or device memory.
//
// A call copies a host list before it returns. It reads a device list on the device, in stream
// order, so that list must stay unchanged until the queued work has ended.
class IndexList {
 public:
  IndexList() = default;
  // NOLINTBEGIN(google-explicit-constructor): host lists are passed as they are.
  IndexList(absl::Span<const int32_t> host) : IndexList(host.data(), host.size(), false) {}
  IndexList(absl::Span<const int64_t> host) : IndexList(host.data(), host.size(), false) {}
  IndexList(const std::vector<int32_t>& host) : IndexList(host.data(), host.size(), false) {}
  IndexList(const std::vector<int64_t>& host) : IndexList(host.data(), host.size(), false) {}
  // NOLINTEND(google-explicit-constructor)

  static IndexList OnDevice(const int32_t* data, int64_t size) { return {data, size, true}; }
  static IndexList OnDevice(const int64_t* data, int64_t size) { return {data, size, true}; }

  const void* data() const { return data_; }
  int64_t size() const { return size_; }
  bool is_int64() const { return is_int64_; }
  bool on_device() const { return on_device_; }

  // Host lists only.
  int64_t operator[](int64_t i) const {
    return is_int64_ ? static_cast<const int64_t*>(data_)[i]
                     : static_cast<const int32_t*>(data_)[i];
  }

 private:
  template <typename T>
  IndexList(const T* data, int64_t size, bool on_device)
      : data_(data), size_(size), is_int64_(sizeof(T) == 8), on_device_(on_device) {}

  const void* data_ = nullptr;
  int64_t size_ = 0;
  bool is_int64_ = false;
  bool on_device_ = false;
};

}  // namespace kvtier
