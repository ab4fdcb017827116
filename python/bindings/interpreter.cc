#include "interpreter.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_join.h"

namespace kvtier::python {
namespace {

// Imported once, since nothing can be imported while the interpreter exits.
nb::handle interop_module;
nb::handle records_module;

nb::object Call(nb::handle function, nb::handle arguments, nb::handle keywords) {
  PyObject* result = nullptr;
  ParkAtExit([&] { result = PyObject_Call(function.ptr(), arguments.ptr(), keywords.ptr()); });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

void ParkAtExit(absl::FunctionRef<void()> call) {
  try {
    call();
  } catch (...) {
    while (true) pause();
  }
}

nb::object CallInterop(const char* function, const nb::tuple& arguments) {
  return Call(nb::getattr(interop_module, function), arguments, nb::handle());
}

nb::object Record(const char* type, std::initializer_list<Field> fields) {
  nb::dict keywords;
  for (const Field& field : fields) keywords[field.name] = field.value;
  return Call(nb::getattr(records_module, type), nb::tuple(), keywords);
}

bool IsRecord(nb::handle object, const char* type) {
  return nb::isinstance(object, nb::getattr(records_module, type));
}

void ExpectRecord(const std::string& name, nb::handle object, const char* type) {
  if (IsRecord(object, type)) return;
  Refuse(name, " is of type ", Py_TYPE(object.ptr())->tp_name, "; it must be a ", type);
}

void Raise(const absl::Status& status) {
  const nb::object error = Interop("error", absl::StatusCodeToString(status.code()).c_str(),
                                   nb::bytes(status.message().data(), status.message().size()));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

int Choose(const char* name, const std::string& value, std::initializer_list<const char*> choices) {
  const auto* found = std::find(choices.begin(), choices.end(), value);
  if (found != choices.end()) return found - choices.begin();
  Refuse(name, " is \"", value, "\"; it must be one of ", absl::StrJoin(choices, ", "));
}

}  // namespace kvtier::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  namespace python = kvtier::python;

  // Engines exit with their pools alive, and that is no fault.
  nb::set_leak_warnings(false);
  module.attr("__version__") = KVTIER_VERSION;
  python::interop_module = nb::module_::import_("kvtier._interop").release();
  python::records_module = nb::module_::import_("kvtier._records").release();

  python::BindLifetimes(module);
  python::BindCacheOps(module);
  python::BindPools(module);
  python::BindModelGeometry(module);
  python::BindModelConfig(module);
  python::BindTransfers(module);
  python::BindKeys(module);
  python::BindStores(module);
  python::BindCache(module);
  python::BindHostCache(module);
}
