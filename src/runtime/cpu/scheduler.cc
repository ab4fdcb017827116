#include "runtime/cpu/scheduler.h"

#include <algorithm>
#include <atomic>
#include <system_error>
#include <utility>
#include <vector>

#include "core/status.h"

namespace kvtier::internal {
namespace {

uint64_t IdOf(Stream stream) { return reinterpret_cast<uint64_t>(stream.native()); }

// Unique in the process, so that a closed stream or another device's is recognised. It starts
// above CUDA's special handles.
uint64_t NewStreamId() {
  static std::atomic<uint64_t> next = 16;
  return next++;
}

}  // namespace

Scheduler::Scheduler(std::optional<uint64_t> seed) {
  if (seed) random_.emplace(*seed);
}

Scheduler::~Scheduler() {
  SynchronizeAll().IgnoreError();
  for (auto& [id, queue] : queues_) {
    {
      const MutexLock lock(mutex_);
      queue.closed = true;
    }
    queue.wake.NotifyOne();
    if (queue.thread.joinable()) queue.thread.join();
  }
}

absl::StatusOr<Stream> Scheduler::Open() {
  // Closed queues leave the map under the lock, and their threads are joined outside it.
  std::vector<decltype(queues_)::node_type> finished;
  const MutexLock lock(mutex_);
  KVTIER_RETURN_IF_ERROR(Unshared(error_));
  const uint64_t id = NewStreamId();
  KVTIER_RETURN_IF_ERROR(AddQueue(id).status());
  for (auto next = queues_.begin(); next != queues_.end();) {
    const auto entry = next++;
    const Queue& queue = entry->second;
    if (queue.closed && queue.ended == queue.queued) finished.push_back(queues_.extract(entry));
  }
  Unlocked(mutex_, [&] {
    for (auto& node : finished) {
      if (node.mapped().thread.joinable()) node.mapped().thread.join();
    }
  });
  return Stream(reinterpret_cast<void*>(id));
}

void Scheduler::Close(Stream stream) {
  const MutexLock lock(mutex_);
  Queue& queue = queues_.at(IdOf(stream));
  queue.closed = true;
  queue.wake.NotifyOne();
}

absl::Status Scheduler::Enqueue(Stream stream, std::function<void()> work) {
  return Push(stream, {.work = std::move(work)});
}

absl::StatusOr<Scheduler::MarkPtr> Scheduler::Record(Stream stream) {
  auto mark = std::make_shared<Mark>();
  KVTIER_RETURN_IF_ERROR(Push(stream, {.signalled = mark}));
  return mark;
}

absl::Status Scheduler::Wait(Stream stream, MarkPtr mark, Clock::time_point deadline) {
  return Push(stream, {.awaited = std::move(mark), .deadline = deadline});
}

void Scheduler::Reach(Mark& mark) {
  const MutexLock lock(mutex_);
  mark.reached = true;
  WakeWaiters();
}

absl::StatusOr<bool> Scheduler::Reached(const Mark& mark) {
  const MutexLock lock(mutex_);
  // Most polls leave a burst of queueing alone, so that it piles up and can be reordered.
  constexpr auto kQuiet = std::chrono::microseconds(500);
  if (random_ && !mark.reached && (Clock::now() - last_push_ > kQuiet || ++polls_ % 16 == 0)) {
    for (auto tasks = (*random_)() % 64; tasks > 0 && !mark.reached && RunRandomTask();) --tasks;
  }
  if (error_.ok()) return mark.reached;
  if (running_ > 0) return false;
  return Unshared(error_);
}

absl::Status Scheduler::Synchronize(const Mark& mark) {
  const MutexLock lock(mutex_);
  return RunUntil([&] { return mark.reached; });
}

absl::Status Scheduler::SynchronizeAll() {
  const MutexLock lock(mutex_);
  std::vector<std::pair<uint64_t, uint64_t>> goals;
  goals.reserve(queues_.size());
  for (const auto& [id, queue] : queues_) goals.emplace_back(id, queue.queued);
  return RunUntil([&] {
    return std::all_of(goals.begin(), goals.end(), [&](const auto& goal) {
      mutex_.AssertHeld();
      const auto entry = queues_.find(goal.first);
      return entry == queues_.end() || entry->second.ended >= goal.second;
    });
  });
}

void Scheduler::Fail(absl::Status error) {
  const MutexLock lock(mutex_);
  error_ = std::move(error);
  for (auto& [id, queue] : queues_) {
    queue.ended += queue.tasks.size();
    queue.tasks.clear();
    queue.wake.NotifyOne();
  }
  progress_.NotifyAll();
}

absl::StatusOr<Scheduler::Queue*> Scheduler::AddQueue(uint64_t id) {
  Queue& queue = queues_[id];
  if (random_) {
    queue.priority = (*random_)();
    return &queue;
  }
  try {
    queue.thread = std::thread([this, &queue] { Serve(queue); });
  } catch (const std::system_error& error) {
    queues_.erase(id);
    return absl::ResourceExhaustedError(absl::StrCat("no thread for a stream: ", error.what()));
  }
  return &queue;
}

absl::Status Scheduler::Push(Stream stream, Task task) {
  const MutexLock lock(mutex_);
  KVTIER_RETURN_IF_ERROR(Unshared(error_));
  const uint64_t id = IdOf(stream);
  if (id == 0 && !queues_.contains(id)) KVTIER_RETURN_IF_ERROR(AddQueue(id).status());
  const auto entry = queues_.find(id);
  if (entry == queues_.end() || entry->second.closed) {
    return InvalidArgument("stream ", id, " is not an open stream of this CPU device");
  }
  Queue& queue = entry->second;
  ++queue.queued;
  if (task.signalled) *task.signalled = {.stream_id = id, .sequence = queue.queued};
  queue.tasks.push_back(std::move(task));
  if (random_) last_push_ = Clock::now();
  if (queue.tasks.size() == 1) queue.wake.NotifyOne();
  return absl::OkStatus();
}

bool Scheduler::CanRun(const Queue& queue) {
  if (queue.running || queue.tasks.empty()) return false;
  const Task& task = queue.tasks.front();
  return !task.awaited || task.awaited->reached || Clock::now() >= task.deadline;
}

void Scheduler::RunFront(Queue& queue) {
  Task task = std::move(queue.tasks.front());
  queue.tasks.pop_front();
  if (task.work) {
    queue.running = true;
    ++running_;
    Unlocked(mutex_, [&] { std::exchange(task.work, nullptr)(); });
    --running_;
    queue.running = false;
  }
  if (task.signalled) {
    task.signalled->reached = true;
    task.signalled->time = Clock::now();
  }
  ++queue.ended;
  WakeWaiters();
}

// Wakes only those who can go on: a transfer is thousands of tasks, and most concern nobody else.
void Scheduler::WakeWaiters() {
  for (auto& [id, queue] : queues_) {
    if (!queue.tasks.empty() && queue.tasks.front().awaited &&
        queue.tasks.front().awaited->reached) {
      queue.wake.NotifyOne();
    }
  }
  if (random_ || !error_.ok() ||
      std::ranges::any_of(goals_, [](const auto* done) { return (*done)(); })) {
    progress_.NotifyAll();
  }
}

void Scheduler::Serve(Queue& queue) {
  const MutexLock lock(mutex_);
  while (!queue.closed || !queue.tasks.empty()) {
    if (CanRun(queue)) {
      RunFront(queue);
    } else if (queue.tasks.empty()) {
      queue.wake.Await(mutex_, [&] { return queue.closed || !queue.tasks.empty(); });
    } else {
      queue.wake.Await(
          mutex_, [&] { return queue.tasks.empty() || CanRun(queue); },
          absl::FromChrono(queue.tasks.front().deadline - Clock::now()));
    }
  }
}

bool Scheduler::RunRandomTask() {
  Queue* chosen = nullptr;
  for (auto& [id, queue] : queues_) {
    if (!CanRun(queue)) continue;
    if ((*random_)() % 16 == 0) queue.priority = (*random_)();
    if (chosen == nullptr || queue.priority > chosen->priority) chosen = &queue;
  }
  if (chosen != nullptr) RunFront(*chosen);
  return chosen != nullptr;
}

absl::Status Scheduler::RunUntil(const std::function<bool()>& done) {
  goals_.push_back(&done);
  const auto has_ended = [&] {
    mutex_.AssertHeld();
    return error_.ok() ? done() : running_ == 0;
  };
  const auto can_go_on = [&] {
    mutex_.AssertHeld();
    return has_ended() ||
           std::ranges::any_of(queues_, [](const auto& entry) { return CanRun(entry.second); });
  };
  while (!has_ended()) {
    if (!random_) {
      progress_.Await(mutex_, has_ended);
    } else if (!RunRandomTask()) {
      progress_.Await(mutex_, can_go_on, absl::Milliseconds(1));  // a held stream may time out
    }
  }
  std::erase(goals_, &done);
  return Unshared(error_);
}

}  // namespace kvtier::internal
