#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "core/mutex.h"
#include "kvtier/device.h"

namespace kvtier::internal {

// The CPU device's streams. Thread-safe.
//
// Without a seed, each stream has a thread. With one there are no threads: work runs only when
// someone waits or polls, on that thread, in a random order among those that streams and marks
// allow. That order starves streams on purpose, so that a missing wait shows.
class Scheduler {
 public:
  using Clock = std::chrono::steady_clock;

  // A point in a stream. Its last two fields are guarded by the scheduler.
  struct Mark {
    uint64_t stream_id = 0;
    uint64_t sequence = 0;
    bool reached = false;
    Clock::time_point time;
  };
  using MarkPtr = std::shared_ptr<Mark>;

  explicit Scheduler(std::optional<uint64_t> seed);
  // Runs what is still queued.
  ~Scheduler();

  absl::StatusOr<Stream> Open();
  // What is queued still runs.
  void Close(Stream stream);

  absl::Status Enqueue(Stream stream, std::function<void()> work);
  absl::StatusOr<MarkPtr> Record(Stream stream);
  // Holds up `stream` until `mark` is reached or the deadline has passed.
  absl::Status Wait(Stream stream, MarkPtr mark,
                    Clock::time_point deadline = Clock::time_point::max());
  // Reaches a mark that is in no stream.
  void Reach(Mark& mark);

  absl::StatusOr<bool> Reached(const Mark& mark);
  absl::Status Synchronize(const Mark& mark);
  absl::Status SynchronizeAll();

  // Fails for good, as a GPU does: queued work is dropped, and every call returns `error`.
  void Fail(absl::Status error);

 private:
  struct Task {
    MarkPtr awaited;
    Clock::time_point deadline;
    std::function<void()> work;
    MarkPtr signalled;
  };

  // Guarded by `mutex_`, except for joining `thread`.
  struct Queue {
    std::deque<Task> tasks;
    uint64_t queued = 0;
    uint64_t ended = 0;
    uint64_t priority = 0;
    bool running = false;
    bool closed = false;
    Condition wake;
    std::thread thread;
  };

  absl::StatusOr<Queue*> AddQueue(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Push(Stream stream, Task task);
  static bool CanRun(const Queue& queue);
  // Lets go of the lock while the task's work runs.
  void RunFront(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeWaiters() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Serve(Queue& queue);
  bool RunRandomTask() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status RunUntil(const std::function<bool()>& done) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  Condition progress_;
  // Of those who wait on `progress_`.
  std::vector<const std::function<bool()>*> goals_ ABSL_GUARDED_BY(mutex_);
  // By the stream's handle; 0 is the default stream.
  std::map<uint64_t, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);

  std::optional<std::mt19937_64> random_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_push_ ABSL_GUARDED_BY(mutex_);
  uint64_t polls_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvtier::internal
