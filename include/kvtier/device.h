#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "kvtier/types.h"

namespace kvtier {

namespace internal {
class Backend;
class EventState;
}  // namespace internal

// A queue of work on a device, not owned. On CUDA the handle is a cudaStream_t, and any of the
// engine's streams in the device's primary context will do. `Stream()` is the device's default
// stream: on CUDA the legacy one, however the engine is compiled.
class Stream {
 public:
  Stream() = default;
  explicit Stream(void* native) : native_(native) {}

  void* native() const { return native_; }
  bool operator==(const Stream&) const = default;

 private:
  void* native_ = nullptr;
};

// Keeps a stream alive. Copies share it, and work that is queued when the last one is dropped still
// runs. Thread-safe.
class OwnedStream {
 public:
  OwnedStream() = default;
  operator Stream() const& { return stream_; }  // NOLINT(google-explicit-constructor)
  // The stream would end with the temporary.
  operator Stream() const&& = delete;

 private:
  friend struct internal::Access;
  OwnedStream(Stream stream, std::shared_ptr<void> owner)
      : stream_(stream), owner_(std::move(owner)) {}

  Stream stream_;
  std::shared_ptr<void> owner_;
};

// A point in a stream, which may outlive the stream. `Event()` is a point that has always been
// reached. Copies share the point. Thread-safe.
class Event {
 public:
  Event() = default;

  // Orders later work on `stream` behind this point, without blocking. Refuses a stream that is
  // being captured.
  absl::Status Wait(Stream stream) const;
  // Blocks until the point is reached, or returns DeadlineExceeded. A zero timeout polls.
  absl::Status Await(absl::Duration timeout = absl::InfiniteDuration()) const;
  // The device's time from `earlier` to this point. Both must have been reached.
  absl::StatusOr<absl::Duration> Since(const Event& earlier) const;

 private:
  friend struct internal::Access;
  explicit Event(std::shared_ptr<internal::EventState> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::EventState> impl_;
};

// Device memory or pinned host memory. Copies share it. Dropping the last one, on any thread, waits
// for the device and then frees it.
class Buffer {
 public:
  Buffer() = default;

  std::byte* data() const { return memory_.get(); }
  int64_t size() const { return size_; }
  template <typename T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  friend struct internal::Access;
  Buffer(std::shared_ptr<std::byte> memory, int64_t size)
      : memory_(std::move(memory)), size_(size) {}

  std::shared_ptr<std::byte> memory_;
  int64_t size_ = 0;
};

// A GPU, or the CPU standing in for one with asynchronous streams. Copies share the device.
// Thread-safe. No call changes the calling thread's current CUDA device.
class Device {
 public:
  // `name` is "cpu", "cuda", "cuda:N", or "auto" for the first GPU if there is one. Where a GPU
  // cannot be used, as when its driver is too old, "auto" is the CPU and logs an error, once.
  static absl::StatusOr<Device> Open(const std::string& name = "auto");
  // The names of the devices present: "cpu", then each GPU.
  static std::vector<std::string> List();

  // "cpu" or "cuda:N". Like the description, valid while the device lives.
  const std::string& name() const;
  // The hardware's own name, such as "NVIDIA H100 80GB HBM3".
  const std::string& description() const;
  // N of "cuda:N", or -1 for the CPU.
  int cuda_ordinal() const;
  bool is_cuda() const { return cuda_ordinal() >= 0; }

  absl::StatusOr<OwnedStream> CreateStream() const;
  // Uninitialised, and aligned to 256 bytes.
  absl::StatusOr<Buffer> Allocate(int64_t bytes) const;
  // The same in host memory, which copies and kernels reach at the same address.
  absl::StatusOr<Buffer> AllocatePinned(int64_t bytes) const;

  // Queues a copy between any two kinds of memory. Both must stay valid until it has run. On CUDA
  // it may block if one of them is host memory that is not pinned.
  absl::Status Copy(void* destination, const void* source, int64_t bytes, Stream stream) const;
  // Queues `work`, which runs on another thread and holds up `stream` meanwhile. It must not
  // throw, call CUDA or this library, own one of its handles, or wait for other queued work: CUDA
  // may run all such functions on one thread. After a device error it never runs.
  absl::Status Enqueue(Stream stream, std::function<void()> work) const;
  // The point behind what `stream` holds now. Like Enqueue, it refuses a stream that is being
  // captured.
  absl::StatusOr<Event> Record(Stream stream) const;

  // Block until the stream, or every stream, has run what it holds now.
  absl::Status Synchronize(Stream stream) const;
  absl::Status Synchronize() const;

  bool operator==(const Device&) const = default;

 private:
  friend struct internal::Access;
  explicit Device(std::shared_ptr<internal::Backend> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<internal::Backend> impl_;
};

}  // namespace kvtier
