#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "storage/disk/segment.h"

struct io_uring;

namespace kvtier::internal {

// Moves pages between memory and cells for one thread at a time: several at once through io_uring,
// else one by one with direct I/O, else through the page cache. Whatever a faster way refuses is
// done again in the plainest.
class PageQueue {
 public:
  struct Request {
    size_t id = 0;
    bool write = false;
    const DiskSegment* segment = nullptr;
    int64_t cell = 0;
    absl::Span<std::byte> page;
  };
  struct Result {
    size_t id;
    absl::Status status;  // DataLoss if the file ends too soon.
  };

  explicit PageQueue(bool use_io_uring);
  // The queue must be empty.
  ~PageQueue();

  bool empty() const { return in_flight_ == 0 && results_.empty(); }
  // Whether Start may be called; if not, Finish comes first.
  bool has_room() const;
  // It lost its ring to a shortage that may have passed, so a new queue would be faster.
  bool is_spent() const { return spent_; }

  // The page is in use until Finish has returned its id.
  void Start(const Request& request);
  // Waits for any one request.
  Result Finish();

 private:
  // Pages of 64 KiB need this many in flight to keep a disk busy.
  static constexpr int kDepth = 128;

  struct Operation {
    Request request;
    bool in_flight = false;
    // The page's whole blocks, then `tail`.
    std::array<iovec, 2> parts{};
    // Direct I/O moves whole blocks, so the page's last, partial one goes through here.
    std::byte* tail = nullptr;
  };
  // A block for each operation, or none. The mapping is shared, since direct I/O on private memory
  // can go astray when another thread forks.
  struct Tails {
    Tails();
    Tails(const Tails&) = delete;
    ~Tails();
    std::byte* blocks = nullptr;
  };

  bool Submit(Operation& operation);
  Result Reap();
  // `outcome` is the count of bytes moved directly, or a negated errno.
  Result Conclude(const Operation& operation, int64_t outcome);

  [[maybe_unused]] io_uring* ring_ = nullptr;
  bool ring_usable_ = false;
  bool spent_ = false;
  Tails tails_;
  bool direct_usable_ = tails_.blocks != nullptr;
  std::array<Operation, kDepth> operations_;
  int in_flight_ = 0;
  int64_t bytes_in_flight_ = 0;
  std::vector<Result> results_;
};

}  // namespace kvtier::internal
