#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

// Calls into the package's Python half: helpers, records and errors.
namespace kvtier::python {

namespace nb = nanobind;

void BindLifetimes(nb::module_& module);
void BindCacheOps(nb::module_& module);
void BindPools(nb::module_& module);
void BindModelGeometry(nb::module_& module);
void BindModelConfig(nb::module_& module);
void BindTransfers(nb::module_& module);
void BindKeys(nb::module_& module);
void BindStores(nb::module_& module);
void BindCache(nb::module_& module);
void BindHostCache(nb::module_& module);

// Runs a function of Python's C API that may take the GIL. An exiting interpreter ends a daemon
// thread there by unwinding its stack, which C++ frames turn into an abort. It sleeps instead.
void ParkAtExit(absl::FunctionRef<void()> call);

nb::object CallInterop(const char* function, const nb::tuple& arguments);

// Calls a function of kvtier._interop.
template <typename... Arguments>
nb::object Interop(const char* function, const Arguments&... arguments) {
  return CallInterop(function, nb::make_tuple(arguments...));
}

struct Field {
  template <typename T>
  Field(const char* field_name, const T& field_value)
      : name(field_name), value(nb::cast(field_value)) {}

  const char* name;
  nb::object value;
};

// Makes a record of kvtier._records.
nb::object Record(const char* type, std::initializer_list<Field> fields);
bool IsRecord(nb::handle object, const char* type);
// Refuses the argument `name` unless it is such a record.
void ExpectRecord(const std::string& name, nb::handle object, const char* type);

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

}  // namespace kvtier::python
