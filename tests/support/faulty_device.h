#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "kvtier/device.h"
#include "runtime/cpu/scheduler.h"

namespace kvtier::test {

enum class Call {
  kAllocate,
  kRegister,
  kUnregister,
  kCreateStream,
  kRecord,
  kWait,
  kCopy,
  kMove,
  kCacheKernel,
  kEnqueue
};

struct CallInfo {
  Call call;
  Stream stream;
  int64_t bytes = 0;
};

class InterceptingBackend;

// Wraps any device so that a test sees each call first, and can fail it. Make all pools, streams
// and events from device(), not from the wrapped one. Thread-safe.
class FaultyDevice {
 public:
  // Runs on the calling thread. An error is the call's result, and the call is then not made.
  using Hook = std::function<absl::Status(const CallInfo&)>;

  explicit FaultyDevice(const Device& wrapped);

  const Device& device() const { return device_; }

  // Makes the engines created from now on choose among all paths, even on the CPU. Not thread-safe.
  void PlanAsForAGpu() const;
  // Replaces the hook. An empty one lets everything through.
  void SetHook(Hook hook) const;
  // Sets a hook that lets `calls` calls through, fails one with InjectedError, and no more.
  void FailAfter(int64_t calls) const;

 private:
  std::shared_ptr<InterceptingBackend> backend_;
  Device device_;
};

absl::Status InjectedError();

// Fails a CPU device for good, as a GPU fails: queued work is dropped, and every later call and
// wait returns InjectedError. Not for Device::Open("cpu"), which the whole process shares.
void BreakDevice(const Device& cpu_device);

internal::Scheduler& SchedulerOf(const Device& cpu_device);

}  // namespace kvtier::test
