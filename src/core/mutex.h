#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cassert>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"

// The standard mutex and condition variable, with the annotations that Clang checks. A system's
// Abseil is built without ThreadSanitizer, which therefore cannot see an absl::Mutex.
namespace kvtier::internal {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    mutex_.lock();
    SetOwned(true);
  }
  void Unlock() ABSL_UNLOCK_FUNCTION() {
    SetOwned(false);
    mutex_.unlock();
  }
  // Tells Clang what it cannot follow: that this thread has the lock, in a lambda or under another
  // name. A debug build checks it.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {
    assert(owner_.load(std::memory_order_relaxed) == pthread_self());
  }

 private:
  friend class Condition;

  void SetOwned([[maybe_unused]] bool owned) {
#ifndef NDEBUG
    owner_.store(owned ? pthread_self() : pthread_t(), std::memory_order_relaxed);
#endif
  }

  std::mutex mutex_;
  std::atomic<pthread_t> owner_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Unlock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

 private:
  Mutex& mutex_;
};

// Runs `work` without the lock, and returns its result with the lock taken again.
template <typename Work>
auto Unlocked(Mutex& mutex, Work work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  struct Relock {
    Mutex& mutex;
    ~Relock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Lock(); }
  };
  [&]() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Unlock(); }();
  const Relock relock{mutex};
  return work();
}

class Condition {
 public:
  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

  // Sleeps until it is notified or `timeout` has passed, and may wake for no reason.
  void Sleep(Mutex& mutex, absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    const auto has_slept = [slept = false]() mutable { return std::exchange(slept, true); };
    Await(mutex, has_slept, timeout);
  }

  // Sleeps until `done()`, which is called under the lock. False if it is still false after
  // `timeout`.
  template <typename Done>
  bool Await(Mutex& mutex, Done done, absl::Duration timeout = absl::InfiniteDuration())
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    // Far beyond any wait, and still within what a condition variable can add to the time.
    constexpr absl::Duration kLongest = absl::Hours(24 * 365 * 100);
    if (timeout <= absl::ZeroDuration()) return done();
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const bool is_done =
        changed_.wait_for(lock, absl::ToChronoNanoseconds(std::min(timeout, kLongest)), [&] {
          mutex.SetOwned(true);
          return done();
        });
    lock.release();
    return is_done;
  }

 private:
  std::condition_variable changed_;
};

}  // namespace kvtier::internal
