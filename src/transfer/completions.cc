#include "transfer/completions.h"

#include <boost/lockfree/spsc_queue.hpp>
#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <system_error>
#include <utility>

#include "core/access.h"
#include "core/log.h"
#include "core/mutex.h"
#include "core/status.h"

namespace kvtier::internal {

struct Completions::Shared {
  struct Line {
    boost::lockfree::spsc_queue<std::shared_ptr<TransferState>> pending{kMaxPending};
    LaneCounters counters;
    std::atomic<int64_t> watched = 0;
    std::atomic<int64_t> reported = 0;

    int64_t backlog() const { return watched - reported; }
  };

  Line& line(Direction direction) { return lines[static_cast<int>(direction)]; }
  bool idle() const { return lines[0].backlog() == 0 && lines[1].backlog() == 0; }

  // Taking the lock keeps the change from slipping between a sleeper's check and its sleep.
  void Announce() {
    const MutexLock lock(mutex);
    changed.NotifyAll();
  }

  void ReportEnded(Line& line) {
    while (line.backlog() > 0) {
      const std::shared_ptr<TransferState> transfer = line.pending.front();
      const std::optional<absl::Status> status = transfer->Poll();
      if (!status) return;
      const QueuedTransfer& queued = transfer->queued();
      queued.end->backend().EndRange(queued.profiler_range);
      line.pending.pop();
      ++line.reported;
      Announce();
      if (!status->ok())
        Log(LogLevel::kWarning, absl::StrCat("a transfer failed: ", status->ToString()));
      if (observer) {
        observer({queued.direction, queued.bytes, *status, Access::Make<Event>(queued.start),
                  Access::Make<Event>(queued.end)});
      }
      transfer->RunCallbacks();
    }
  }

  // False once there is none, and the engine is stopping.
  bool AwaitWork() {
    const MutexLock lock(mutex);
    changed.Await(mutex, [this] {
      mutex.AssertHeld();
      return stopping || !idle();
    });
    return !idle();
  }

  // It polls because a blocking wait on one direction would delay the other's reports.
  void Run() {
    constexpr auto kPollInterval = std::chrono::microseconds(100);
    pthread_setname_np(pthread_self(), "kvtier-complete");
    while (AwaitWork()) {
      std::this_thread::sleep_for(kPollInterval);
      for (Line& line : lines) ReportEnded(line);
    }
  }

  Observer observer;
  std::shared_ptr<std::byte> faults;  // pinned: IndexFault[direction][kMaxPending]
  std::array<Line, 2> lines;
  Mutex mutex;
  Condition changed;
  bool stopping ABSL_GUARDED_BY(mutex) = false;
};

absl::StatusOr<std::unique_ptr<Completions>> Completions::Start(Backend& backend,
                                                                Observer observer) {
  auto shared = std::make_shared<Shared>();
  shared->observer = std::move(observer);
  KVTIER_ASSIGN_OR_RETURN(
      shared->faults, backend.Allocate(MemoryKind::kPinned, sizeof(IndexFault) * 2 * kMaxPending));
  try {
    return std::unique_ptr<Completions>(
        new Completions(shared, std::thread([shared] { shared->Run(); })));
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("no completion thread: ", error.what()));
  }
}

Completions::~Completions() {
  {
    const MutexLock lock(shared_->mutex);
    shared_->stopping = true;
  }
  shared_->changed.NotifyAll();
  if (thread_.get_id() == std::this_thread::get_id()) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

LaneCounters& Completions::counters(Direction direction) {
  return shared_->line(direction).counters;
}

IndexFault* Completions::WaitForRoom(Direction direction) {
  const Shared::Line& line = shared_->line(direction);
  if (line.backlog() == kMaxPending) {
    const MutexLock lock(shared_->mutex);
    shared_->changed.Await(shared_->mutex, [&] { return line.backlog() < kMaxPending; });
  }
  IndexFault* fault = reinterpret_cast<IndexFault*>(shared_->faults.get()) +
                      static_cast<int>(direction) * kMaxPending + line.watched % kMaxPending;
  *fault = {};
  return fault;
}

void Completions::Watch(const std::shared_ptr<TransferState>& transfer) {
  Shared::Line& line = shared_->line(transfer->queued().direction);
  line.pending.push(transfer);
  ++line.watched;
  shared_->Announce();
}

}  // namespace kvtier::internal
