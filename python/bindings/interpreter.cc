#include "interpreter.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <vector>

#include "absl/strings/str_join.h"
#include "kvtier/log.h"

namespace kvtier::python {
namespace {

nb::bytes Bytes(absl::string_view text) { return nb::bytes(text.data(), text.size()); }

// Work for the interpreter, left by threads without the GIL. The main thread does it as soon as it
// runs Python code, and any other thread when it returns from the library.
class Mailbox {
 public:
  // Never destroyed: the library's threads may outlive the interpreter.
  static Mailbox& Get() {
    static auto* mailbox = new Mailbox;
    return *mailbox;
  }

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
        Interop("log")(static_cast<int>(level), Bytes(message));
      } catch (nb::python_error& error) {
        if (error.matches(PyExc_KeyboardInterrupt)) {
          PyErr_SetInterrupt();
        } else {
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
  static int OnMainThread(void*) {
    Get().announced_ = false;
    Get().Deliver();
    return 0;
  }

  void Announce() {
    filled_ = true;
    if (closed_ || announced_.exchange(true)) return;
    if (Py_AddPendingCall(OnMainThread, nullptr) != 0) announced_ = false;
  }

  std::mutex mutex_;
  std::vector<PyObject*> dropped_;
  std::vector<std::pair<LogLevel, std::string>> messages_;
  bool closed_ = false;
  std::atomic<bool> filled_ = false;
  std::atomic<bool> announced_ = false;
};

}  // namespace

nb::object Interop(const char* name) { return nb::module_::import_("kvtier._interop").attr(name); }

nb::object Record(const char* type, std::initializer_list<nb::object> fields) {
  nb::list arguments;
  for (const nb::object& field : fields) arguments.append(field);
  return nb::module_::import_("kvtier.records").attr(type)(*arguments);
}

void Raise(const absl::Status& status) {
  const nb::object error =
      Interop("error")(absl::StatusCodeToString(status.code()).c_str(), Bytes(status.message()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

int Choose(const char* name, const std::string& value, std::initializer_list<const char*> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  if (found != choices.end()) return found - choices.begin();
  Refuse(name, " is \"", value, "\"; it must be one of ", absl::StrJoin(choices, ", "));
}

void RunWithoutGil(absl::FunctionRef<void()> work) {
  {
    const nb::gil_scoped_release released;
    work();
  }
  Mailbox::Get().Deliver();
}

absl::Duration ReadTimeout(nb::handle seconds) {
  if (seconds.is_none()) return absl::InfiniteDuration();
  double value = 0;
  if (!nb::try_cast(seconds, value) || !(value >= 0)) {
    Refuse("timeout is ", nb::repr(seconds).c_str(), "; it must be None or 0 or more seconds");
  }
  return absl::Seconds(value);
}

void AwaitInterruptibly(absl::FunctionRef<absl::Status(absl::Duration)> await,
                        absl::Duration timeout) {
  constexpr absl::Duration kSlice = absl::Milliseconds(50);
  const auto start = std::chrono::steady_clock::now();
  for (absl::Duration left = timeout;;) {
    absl::Status status;
    RunWithoutGil([&] { status = await(std::min(left, kSlice)); });
    if (!absl::IsDeadlineExceeded(status)) return Check(status);
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    left = timeout - absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (left <= absl::ZeroDuration()) {
      Raise(absl::DeadlineExceededError("still running after " + absl::FormatDuration(timeout)));
    }
  }
}

std::shared_ptr<void> ShareWithLibrary(nb::object object) {
  return {object.release().ptr(), [](PyObject* owned) { Mailbox::Get().Drop(owned); }};
}

AnyHandle::AnyHandle(void* value, void (*destroy)(void*))
    : value_(value, [destroy](void* owned) { RunWithoutGil([&] { destroy(owned); }); }) {}

const std::shared_ptr<void>& AnyHandle::Value() const {
  if (!value_) Raise(absl::FailedPreconditionError("the object has been closed"));
  return value_;
}

}  // namespace kvtier::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using kvtier::python::AnyHandle;
  using kvtier::python::Mailbox;
  namespace nb = nanobind;

  // Engines exit with their pools alive, and that is no fault.
  nb::set_leak_warnings(false);
  module.attr("__version__") = KVTIER_VERSION;
  kvtier::SetLogSink(
      [](kvtier::LogLevel level, std::string_view message) { Mailbox::Get().Log(level, message); },
      kvtier::LogLevel::kDebug);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([] { Mailbox::Get().Close(); }));

  nb::class_<AnyHandle>(module, "Closable")
      .def("close", &AnyHandle::Close)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](AnyHandle& self, const nb::args&) { self.Close(); });

  kvtier::python::BindCacheOps(module);
  kvtier::python::BindPools(module);
  kvtier::python::BindTransfers(module);
  kvtier::python::BindIndexAndStores(module);
  kvtier::python::BindCache(module);
}
