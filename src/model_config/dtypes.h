#pragma once

#include <optional>

#include "kvtier/geometry.h"
#include "model_config/section.h"

namespace kvtier::internal {

// Nothing if none of `keys` is set, or it is "auto".
std::optional<DType> ReadDType(const Section& config, Section::Keys keys);

// The dtype that a quantization config asks of the KV, if any.
std::optional<DType> ReadQuantizedKv(const Section& quantization);

}  // namespace kvtier::internal
