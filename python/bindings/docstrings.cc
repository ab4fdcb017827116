#include "docstrings.h"

#include <string>

namespace kvtier::python {
namespace {

struct DocstringRow {
  std::string_view name;
  const char* text;
};

constexpr DocstringRow kDocstrings[] = {
#include "docstring_rows.inc"
};

}  // namespace

const char* Docstring(std::string_view owner, std::string_view name) {
  const std::string path = std::string(owner).append(owner.empty() ? "" : ".").append(name);
  for (const DocstringRow& row : kDocstrings) {
    if (row.name == path) return row.text;
  }
  return "";
}

}  // namespace kvtier::python
