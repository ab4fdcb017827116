#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

// How the bindings meet the interpreter: errors, the GIL and lifetimes. The library's threads never
// take the GIL, so that no wait or destructor can deadlock on it.
namespace kvtier::python {

namespace nb = nanobind;

void BindCacheOps(nb::module_& module);
void BindPools(nb::module_& module);
void BindTransfers(nb::module_& module);
void BindIndexAndStores(nb::module_& module);
void BindCache(nb::module_& module);

// An attribute of the package's Python half, kvtier._interop or kvtier.records.
nb::object Interop(const char* name);
nb::object Record(const char* type, std::initializer_list<nb::object> fields);

// Raises the kvtier.Error that stands for `status`.
[[noreturn]] void Raise(const absl::Status& status);

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  Raise(absl::InvalidArgumentError(absl::StrCat(parts...)));
}

inline void Check(const absl::Status& status) {
  if (!status.ok()) Raise(status);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// The position of `value` among `choices`, which follow an enum's order.
int Choose(const char* name, const std::string& value, std::initializer_list<const char*> choices);

void RunWithoutGil(absl::FunctionRef<void()> work);

// Runs `call` without the GIL, and raises its status or returns its value.
template <typename Call>
auto Unlocked(const Call& call) {
  decltype(call()) result;
  RunWithoutGil([&] { result = call(); });
  return Check(std::move(result));
}

// None is no limit.
absl::Duration ReadTimeout(nb::handle seconds);
// Waits without the GIL, in slices between which signal handlers run.
void AwaitInterruptibly(absl::FunctionRef<absl::Status(absl::Duration)> await,
                        absl::Duration timeout = absl::InfiniteDuration());

// A reference to `object` that any thread may drop.
std::shared_ptr<void> ShareWithLibrary(nb::object object);

// What a closable Python object holds. A call works on its own reference, so another thread may
// close the object meanwhile. References are dropped with the GIL, and the last one releases it.
class AnyHandle {
 public:
  void Close() { std::exchange(value_, nullptr).reset(); }

 protected:
  AnyHandle(void* value, void (*destroy)(void*));
  const std::shared_ptr<void>& Value() const;

 private:
  std::shared_ptr<void> value_;
};

template <typename T>
class Handle : public AnyHandle {
 public:
  explicit Handle(T value)
      : AnyHandle(new T(std::move(value)), [](void* owned) { delete static_cast<T*>(owned); }) {}

  std::shared_ptr<T> operator->() const { return Get(); }
  std::shared_ptr<T> Get() const { return std::static_pointer_cast<T>(Value()); }
};

}  // namespace kvtier::python
