#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "interpreter.h"
#include "kvtier/device.h"

// How the library's objects and waits live with the GIL, signals, fork and the interpreter's exit.
// The library's threads never take the GIL, so that no wait or destructor can deadlock on it.
namespace kvtier::python {

void RunWithoutGil(absl::FunctionRef<void()> work);

// Runs `call` without the GIL, and raises its status or returns its value.
template <typename Call>
auto Unlocked(const Call& call) {
  decltype(call()) result;
  RunWithoutGil([&] { result = call(); });
  return Check(std::move(result));
}

// Whether signal handlers run on this thread.
bool OnMainThread();

// Waits without the GIL, and on the main thread in slices between which signal handlers run.
void AwaitInterruptibly(absl::FunctionRef<absl::Status(absl::Duration)> await,
                        absl::Duration timeout = absl::InfiniteDuration());

// For work that cannot be cut into slices. The main thread hands it to another, where it runs to
// its end even if a signal handler raises. So `work` must own all that it uses, and none of
// Python's.
void RunInterruptibly(std::function<void()> work);

// The same for a call with a result, as Unlocked.
template <typename Call>
auto Interruptibly(Call call) {
  const auto result = std::make_shared<decltype(call())>();
  RunInterruptibly([result, call = std::move(call)] { *result = call(); });
  return Check(std::move(*result));
}

// Refuses in a process that was forked after a device had been opened: its threads are gone.
void ExpectUsableDevices();
Device OpenDevice(const std::string& name);

// A reference to `object` that any thread may drop.
std::shared_ptr<void> ShareWithLibrary(nb::object object);

// Whether closing an object waits for queued work as a rule, and so has to answer signals.
enum class Closing { kWaits, kQuick };

// What a closable Python object holds. A call works on its own reference, so another thread may
// close the object meanwhile. References are dropped with the GIL, and the last one releases it.
// A forked process can neither use nor destroy its parent's objects.
class AnyHandle {
 public:
  void Close();

 protected:
  AnyHandle(std::shared_ptr<void> value, Closing closing);
  std::shared_ptr<void> Value() const;

 private:
  struct Owner;

  std::shared_ptr<Owner> owner_;
  Closing closing_;
};

template <typename T, Closing kClosing = Closing::kWaits>
class Handle : public AnyHandle {
 public:
  explicit Handle(T value) : AnyHandle(std::make_shared<T>(std::move(value)), kClosing) {}

  std::shared_ptr<T> operator->() const { return Get(); }
  std::shared_ptr<T> Get() const { return std::static_pointer_cast<T>(Value()); }
};

}  // namespace kvtier::python
