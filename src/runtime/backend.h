#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/fence.h"
#include "kvtier/device.h"
#include "runtime/cache_kernels.h"
#include "runtime/move.h"

namespace kvtier::internal {

// A point in a stream. It exists only once recorded, so a wait on it always orders something.
// An error means that the device has failed.
class EventState : public Fence {
 public:
  virtual Backend& backend() const = 0;
  // Events of one stream are reached in the order of their sequence numbers.
  virtual uint64_t stream_id() const = 0;
  virtual uint64_t sequence() const = 0;
  virtual absl::Status Synchronize() = 0;
  // Both events are timed, reached, and of one backend.
  virtual absl::StatusOr<absl::Duration> Since(const EventState& earlier) const = 0;

  absl::Status Await(absl::Duration timeout) final;
  bool Follows(const Fence& other) const final;
};
using EventPtr = std::shared_ptr<EventState>;

// More than any machine has, and far enough from 2^63 that sums of sizes cannot overflow.
inline constexpr int64_t kMaxAllocationBytes = int64_t{1} << 48;

enum class Timing { kUntimed, kTimed };
enum class MemoryKind { kDevice, kPinned };
enum class StreamPriority { kNormal, kHigh };

// `rows` pieces of `width` bytes. The pitches matter only if there are several.
struct StridedCopy {
  std::byte* destination = nullptr;
  const std::byte* source = nullptr;
  int64_t width = 0;
  int64_t rows = 1;
  int64_t destination_pitch = 0;
  int64_t source_pitch = 0;
};
inline constexpr int64_t kMaxCopyPitch = (int64_t{1} << 31) - 1;

struct AddressRange {
  std::byte* begin = nullptr;
  std::byte* end = nullptr;
};

struct DeviceInfo {
  std::string name;
  std::string description;
  int cuda_ordinal = -1;
  int numa_node = -1;  // -1 if unknown
  // False for the CPU, where staging would only copy the bytes twice.
  bool has_copy_engine = false;
};

// The seam between the library and a device. Thread-safe. Calls that take a stream only queue.
class Backend : public std::enable_shared_from_this<Backend> {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;

  // Aligned to 256 bytes. Freeing waits for the device.
  virtual absl::StatusOr<std::shared_ptr<std::byte>> Allocate(MemoryKind kind, int64_t bytes) = 0;
  // Pins host memory, which kernels then reach at the same address. No copy may span two
  // registrations. AlreadyExists if part of the range is registered. Unregistering waits for the
  // device.
  virtual absl::Status Register(AddressRange range) = 0;
  virtual void Unregister(AddressRange range) = 0;
  // The registration or pinned allocation that holds `address`, whoever made it.
  virtual std::optional<AddressRange> FindRegistration(const std::byte* address) = 0;
  // False if kernels cannot use `address`, as far as the device can tell.
  virtual bool KernelsReach(const void* address) = 0;
  // True if one copy may span this range of device memory.
  virtual bool IsOneAllocation(AddressRange range) = 0;

  // `name` shows in profilers.
  virtual absl::StatusOr<OwnedStream> CreateStream(StreamPriority priority, const char* name) = 0;
  // FailedPrecondition while `stream` is being captured in a graph.
  virtual absl::Status CheckNotCapturing(Stream stream) = 0;
  virtual absl::StatusOr<EventPtr> Record(Stream stream, Timing timing) = 0;
  virtual absl::Status Wait(Stream stream, const EventPtr& event) = 0;
  virtual absl::Status Copy(const StridedCopy& copy, Stream stream) = 0;
  virtual absl::Status Zero(AddressRange range, Stream stream) = 0;
  virtual absl::Status Move(const MoveArgs& args, Stream stream) = 0;
  virtual absl::Status MoveSlots(const SlotArgs& args, Stream stream) = 0;
  virtual absl::Status LookUpSlots(const SlotLookupArgs& args, Stream stream) = 0;
  virtual absl::Status CopyPages(const PageCopyArgs& args, Stream stream) = 0;
  virtual absl::Status Enqueue(Stream stream, std::function<void()> work) = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;
  virtual absl::Status Synchronize() = 0;

  // A named span in profilers, which may end on another thread.
  virtual uint64_t BeginRange(const char* name) = 0;
  virtual void EndRange(uint64_t range) = 0;
};

// Orders `stream`, which a caller chose, behind `event`. A null event has always been reached.
absl::Status WaitOutsideCapture(Stream stream, const EventPtr& event);
// Orders `stream` behind a fence that is an event.
absl::Status WaitInStream(Stream stream, const FencePtr& event);
absl::Status WaitInStream(Stream stream, const FenceSet& events);

}  // namespace kvtier::internal
