// The reader of Hugging Face configs, behind kvtier.read_model_config.
#include "kvtier/model_config.h"

#include <nanobind/stl/string.h>

#include "pools.h"

namespace kvtier::python {

void BindModelConfig(nb::module_& module) {
  module.def(
      "_read_model_config",
      [](const std::string& source, bool is_path, int page_size, int ranks, nb::handle kv_dtype,
         nb::handle state_dtype) {
        ModelConfigOptions options{.page_size = page_size, .ranks = ranks};
        if (!kv_dtype.is_none()) options.kv_dtype = ReadDType(kv_dtype, "kv_dtype");
        if (!state_dtype.is_none()) options.state_dtype = ReadDType(state_dtype, "state_dtype");
        return Check(is_path ? ReadModelConfig(source, options)
                             : ParseModelConfig(source, options));
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none());
}

}  // namespace kvtier::python
