#include "storage/disk/page_queue.h"

#if KVTIER_HAS_LIBURING
#include <liburing.h>
#endif

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

// Enough to keep a disk busy. It also bounds what a call still waits for after its deadline.
constexpr int64_t kMaxBytesInFlight = 32 * kMiB;

int64_t Offset(const PageQueue::Request& request) {
  return request.segment->shape().page_offset(request.cell);
}

int PartCount(const PageQueue::Request& request) {
  return request.page.size() % kBlockBytes == 0 ? 1 : 2;
}

absl::Status MovePlainly(const PageQueue::Request& request) {
  const File& file = request.segment->file();
  if (request.write) return file.Write(Offset(request), request.page);
  KVTIER_ASSIGN_OR_RETURN(const int64_t size, file.Read(Offset(request), request.page));
  return size == request.page.size() ? absl::OkStatus() : absl::DataLossError("the file was cut");
}

}  // namespace

PageQueue::Tails::Tails() {
  void* mapping = mmap(nullptr, kDepth * kBlockBytes, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (mapping != MAP_FAILED) blocks = static_cast<std::byte*>(mapping);
}

PageQueue::Tails::~Tails() {
  if (blocks != nullptr) munmap(blocks, kDepth * kBlockBytes);
}

bool PageQueue::has_room() const {
  return results_.empty() && in_flight_ < kDepth &&
         (in_flight_ < 2 || bytes_in_flight_ < kMaxBytesInFlight);
}

void PageQueue::Start(const Request& request) {
  const File& file = request.segment->direct_file();
  if (!direct_usable_ || !file.is_open() ||
      reinterpret_cast<uintptr_t>(request.page.data()) % kBlockBytes != 0) {
    results_.push_back({request.id, MovePlainly(request)});
    return;
  }
  const auto free = std::ranges::find(operations_, false, &Operation::in_flight);
  Operation& operation = *free;
  const size_t tail_bytes = request.page.size() % kBlockBytes;
  const size_t body_bytes = request.page.size() - tail_bytes;
  operation.request = request;
  operation.tail = tails_.blocks + (free - operations_.begin()) * kBlockBytes;
  operation.parts = {{{request.page.data(), body_bytes}, {operation.tail, kBlockBytes}}};
  if (request.write && tail_bytes > 0) {
    std::memcpy(operation.tail, request.page.data() + body_bytes, tail_bytes);
    std::memset(operation.tail + tail_bytes, 0, kBlockBytes - tail_bytes);
  }

  if (ring_usable_ && Submit(operation)) {
    operation.in_flight = true;
    ++in_flight_;
    bytes_in_flight_ += request.page.size();
    return;
  }
  const auto& move = request.write ? file.calls().write : file.calls().read;
  const ssize_t count =
      move(file.fd(), operation.parts.data(), PartCount(request), Offset(request));
  results_.push_back(Conclude(operation, count < 0 ? -errno : count));
}

PageQueue::Result PageQueue::Finish() {
  if (results_.empty()) return Reap();
  Result result = std::move(results_.back());
  results_.pop_back();
  return result;
}

PageQueue::Result PageQueue::Conclude(const Operation& operation, int64_t outcome) {
  const Request& request = operation.request;
  if (outcome == RoundUpToBlock(request.page.size())) {
    const size_t body_bytes = operation.parts[0].iov_len;
    if (!request.write) {
      std::memcpy(request.page.data() + body_bytes, operation.tail,
                  request.page.size() - body_bytes);
    }
    return {request.id, absl::OkStatus()};
  }
  if (outcome == -EINVAL && std::exchange(direct_usable_, false)) {
    Log(LogLevel::kInfo, "the file system refuses direct I/O; the disk store uses the page cache");
  }
  return {request.id, MovePlainly(request)};
}

#if KVTIER_HAS_LIBURING

PageQueue::PageQueue(bool use_io_uring) {
  if (!use_io_uring) return;
  auto ring = std::make_unique<io_uring>();
  if (const int result = io_uring_queue_init(kDepth, ring.get(), 0); result < 0) {
    Log(LogLevel::kInfo,
        absl::ErrnoToStatus(-result, "the disk store goes without io_uring").message());
    spent_ = result == -EMFILE || result == -ENFILE;
    return;
  }
  ring_ = ring.release();
  ring_usable_ = true;
}

PageQueue::~PageQueue() {
  if (ring_ != nullptr) io_uring_queue_exit(ring_);
  delete ring_;
}

bool PageQueue::Submit(Operation& operation) {
  const Request& request = operation.request;
  io_uring_sqe* entry = io_uring_get_sqe(ring_);  // There is one for each operation.
  const auto prepare = request.write ? io_uring_prep_writev : io_uring_prep_readv;
  prepare(entry, request.segment->direct_file().fd(), operation.parts.data(), PartCount(request),
          Offset(request));
  io_uring_sqe_set_data(entry, &operation);
  // An entry that the kernel did not take would go with the next submission, long after its page
  // was given back. So there is no next one.
  const int submitted = io_uring_submit(ring_);
  ring_usable_ = submitted == 1;
  spent_ = submitted == 0 || submitted == -EAGAIN || submitted == -EBUSY || submitted == -EINTR;
  return ring_usable_;
}

PageQueue::Result PageQueue::Reap() {
  io_uring_cqe* completion = nullptr;
  // The kernel owns the page until it reports, so no error may end this wait.
  while (const int error = io_uring_wait_cqe(ring_, &completion)) {
    if (error != -EINTR) absl::SleepFor(absl::Milliseconds(1));
  }
  Operation& operation = *static_cast<Operation*>(io_uring_cqe_get_data(completion));
  const int outcome = completion->res;
  io_uring_cqe_seen(ring_, completion);
  operation.in_flight = false;
  --in_flight_;
  bytes_in_flight_ -= operation.request.page.size();
  return Conclude(operation, outcome);
}

#else

PageQueue::PageQueue(bool /*use_io_uring*/) {}
PageQueue::~PageQueue() = default;
bool PageQueue::Submit(Operation& /*operation*/) { return false; }
PageQueue::Result PageQueue::Reap() { return {0, absl::InternalError("nothing is in flight")}; }

#endif

}  // namespace kvtier::internal
