#pragma once

#include <nanobind/nanobind.h>

#include <string_view>
#include <utility>

// Declares classes and functions as nanobind does, each with its docstring from kvtier/_core.pyi.
// Editors read that file and help() reads the module, so the text is written once for both.
namespace kvtier::python {

// Of `name` in the class `owner`, or in the module if that is empty. Empty if the stub has none.
const char* Docstring(std::string_view owner, std::string_view name);

template <typename Function, typename... Extra>
void Define(nanobind::module_& module, const char* name, Function&& function,
            const Extra&... extra) {
  module.def(name, std::forward<Function>(function), extra..., Docstring("", name));
}

template <typename... Types>
class Class {
 public:
  template <typename... Extra>
  Class(nanobind::module_& module, const char* name, const Extra&... extra)
      : name_(name), class_(module, name, extra..., Docstring("", name)) {}

  template <typename Function, typename... Extra>
  Class& def(const char* name, Function&& function, const Extra&... extra) {
    class_.def(name, std::forward<Function>(function), extra..., Docstring(name_, name));
    return *this;
  }

  template <typename Function, typename... Extra>
  Class& def_static(const char* name, Function&& function, const Extra&... extra) {
    class_.def_static(name, std::forward<Function>(function), extra..., Docstring(name_, name));
    return *this;
  }

  template <typename Getter>
  Class& def_prop_ro(const char* name, Getter&& getter) {
    class_.def_prop_ro(name, std::forward<Getter>(getter), Docstring(name_, name));
    return *this;
  }

 private:
  const char* name_;
  nanobind::class_<Types...> class_;
};

}  // namespace kvtier::python
