#include "lifetimes.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "docstrings.h"
#include "kvtier/log.h"

namespace kvtier::python {
namespace {

// Work for the interpreter, left by threads without the GIL. The main thread does it as soon as it
// runs Python code, and any other thread when it returns from the library.
class Mailbox {
 public:
  void Drop(PyObject* object) {
    std::lock_guard lock(mutex_);
    dropped_.push_back(object);
    Announce();
  }

  void Log(LogLevel level, std::string_view message) {
    constexpr size_t kMaxMessages = 4096;
    std::lock_guard lock(mutex_);
    if (messages_.size() < kMaxMessages) messages_.emplace_back(level, message);
    Announce();
  }

  void Deliver() {
    if (!filled_) return;
    std::unique_lock lock(mutex_);
    if (closed_) return;
    filled_ = false;
    const auto dropped = std::exchange(dropped_, {});
    const auto messages = std::exchange(messages_, {});
    lock.unlock();

    const nb::error_scope exception_in_flight;
    for (PyObject* object : dropped) Py_DECREF(object);
    for (const auto& [level, message] : messages) {
      try {
        Interop("log", static_cast<int>(level), nb::bytes(message.data(), message.size()));
      } catch (nb::python_error& error) {
        // A signal handler's KeyboardInterrupt or SystemExit must not get lost here.
        if (error.matches(PyExc_Exception) ||
            Py_AddPendingCall(RaiseAgain, error.value().inc_ref().ptr()) != 0) {
          error.discard_as_unraisable("kvtier's logging");
        }
      }
    }
  }

  void Close() {
    Deliver();
    std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  static int RaiseAgain(void* exception) {
    const nb::object owned = nb::steal(static_cast<PyObject*>(exception));
    PyErr_SetObject(owned.type().ptr(), owned.ptr());
    return -1;
  }

  static int DeliverPending(void* self);

  void Announce() {
    filled_ = true;
    if (closed_ || announced_.exchange(true)) return;
    if (Py_AddPendingCall(DeliverPending, this) != 0) announced_ = false;
  }

  std::mutex mutex_;
  std::vector<PyObject*> dropped_;
  std::vector<std::pair<LogLevel, std::string>> messages_;
  bool closed_ = false;
  std::atomic<bool> filled_ = false;
  std::atomic<bool> announced_ = false;
};

// What a forked process has anew. Never destroyed: the library's threads may outlive the
// interpreter.
struct Process {
  unsigned long main_thread = 0;
  bool inherited_devices = false;
  bool opened_devices = false;
  Mailbox mailbox;
};
Process* process = nullptr;

int Mailbox::DeliverPending(void* self) {
  static_cast<Mailbox*>(self)->announced_ = false;
  process->mailbox.Deliver();
  return 0;
}

void AfterForkInChild() {
  process = new Process{.main_thread = PyThread_get_thread_ident(),
                        .inherited_devices = process->inherited_devices || process->opened_devices};
}

}  // namespace

void RunWithoutGil(absl::FunctionRef<void()> work) {
  {
    const auto restore = [](PyThreadState* state) {
      ParkAtExit([state] { PyEval_RestoreThread(state); });
    };
    const std::unique_ptr<PyThreadState, decltype(restore)> released(PyEval_SaveThread(), restore);
    work();
  }
  process->mailbox.Deliver();
}

bool OnMainThread() { return PyThread_get_thread_ident() == process->main_thread; }

void AwaitInterruptibly(absl::FunctionRef<absl::Status(absl::Duration)> await,
                        absl::Duration timeout) {
  const absl::Duration slice = OnMainThread() ? absl::Milliseconds(50) : absl::InfiniteDuration();
  const auto start = std::chrono::steady_clock::now();
  for (absl::Duration left = timeout;;) {
    absl::Status status;
    RunWithoutGil([&] { status = await(std::min(left, slice)); });
    if (!absl::IsDeadlineExceeded(status)) return Check(status);
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    left = timeout - absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (left <= absl::ZeroDuration()) {
      Raise(absl::DeadlineExceededError("still running after " + absl::FormatDuration(timeout)));
    }
  }
}

void RunInterruptibly(std::function<void()> work) {
  // What the work owns is gone by the time that it counts as done.
  std::packaged_task<void()> task(
      [work = std::move(work)]() mutable { std::exchange(work, nullptr)(); });
  std::future<void> done = task.get_future();
  if (OnMainThread()) {
    std::thread(std::move(task)).detach();
    AwaitInterruptibly([&](absl::Duration slice) {
      const bool ready =
          done.wait_for(absl::ToChronoNanoseconds(slice)) == std::future_status::ready;
      return ready ? absl::OkStatus() : absl::DeadlineExceededError("still running");
    });
  } else {
    RunWithoutGil([&] { task(); });
  }
  done.get();
}

void ExpectUsableDevices() {
  if (!process->inherited_devices) return;
  Raise(absl::FailedPreconditionError(
      "this process was forked after kvtier had opened a device; start it with \"spawn\""));
}

Device OpenDevice(const std::string& name) {
  ExpectUsableDevices();
  process->opened_devices = true;
  return Unlocked([&] { return Device::Open(name); });
}

std::shared_ptr<void> ShareWithLibrary(nb::object object) {
  return {object.release().ptr(), [](PyObject* owned) { process->mailbox.Drop(owned); }};
}

struct AnyHandle::Owner {
  explicit Owner(std::shared_ptr<void> owned) : value(std::move(owned)) {}
  Owner(const Owner&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): logging casts only an int and bytes.
  ~Owner() {
    if (maker != process) {
      std::construct_at(&value);  // leaks it: its destructor would wait for the parent's threads
    } else if (value) {
      RunWithoutGil([&] { value.reset(); });
    }
  }

  std::shared_ptr<void> value;
  const Process* const maker = process;
};

AnyHandle::AnyHandle(std::shared_ptr<void> value, Closing closing)
    : owner_(std::make_shared<Owner>(std::move(value))), closing_(closing) {}

void AnyHandle::Close() {
  const std::shared_ptr<Owner> owner = std::move(owner_);
  if (closing_ == Closing::kWaits && owner.use_count() == 1 && owner->maker == process) {
    RunInterruptibly([value = std::move(owner->value)]() mutable { value.reset(); });
  }
}

std::shared_ptr<void> AnyHandle::Value() const {
  if (!owner_) Raise(absl::FailedPreconditionError("the object has been closed"));
  if (owner_->maker != process) {
    Raise(absl::FailedPreconditionError("the object belongs to the process that forked this one"));
  }
  return {owner_, owner_->value.get()};
}

void BindLifetimes(nb::module_& module) {
  const nb::object main_thread = nb::module_::import_("threading").attr("main_thread")();
  process = new Process{.main_thread = nb::cast<unsigned long>(main_thread.attr("ident"))};
  pthread_atfork(nullptr, nullptr, AfterForkInChild);
  SetLogSink([](LogLevel level, std::string_view message) { process->mailbox.Log(level, message); },
             LogLevel::kDebug);
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([] { process->mailbox.Close(); }));

  Class<AnyHandle>(module, "Closable")
      .def("close", &AnyHandle::Close)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](AnyHandle& self, const nb::args&) { self.Close(); });
}

}  // namespace kvtier::python
