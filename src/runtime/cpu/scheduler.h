#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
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

  struct Queue {
    std::deque<Task> tasks;
    uint64_t queued = 0;
    uint64_t ended = 0;
    uint64_t priority = 0;
    bool running = false;
    bool closed = false;
    std::condition_variable wake;
    std::thread thread;
  };

  using Lock = std::unique_lock<std::mutex>;

  absl::StatusOr<Queue*> AddQueue(uint64_t id);
  absl::Status Push(Stream stream, Task task);
  static bool CanRun(const Queue& queue);
  void RunFront(Queue& queue, Lock& lock);
  void WakeWaiters();
  void Serve(Queue& queue);
  bool RunRandomTask(Lock& lock);
  absl::Status RunUntil(const std::function<bool()>& done, Lock& lock);

  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<const std::function<bool()>*> goals_;  // of those who wait on `progress_`
  std::map<uint64_t, Queue> queues_;  // by the stream's handle; 0 is the default stream
  int running_ = 0;
  absl::Status error_;

  std::optional<std::mt19937_64> random_;
  Clock::time_point last_push_;
  uint64_t polls_ = 0;
};

}  // namespace kvtier::internal
