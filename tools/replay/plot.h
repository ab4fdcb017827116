#pragma once

#include <cstdint>
#include <string>

#include "replay/sweep.h"

namespace kvtier::tools::replay {

// An SVG picture of hit ratio by host size, with a curve for each policy and routing. `subtitle`
// may hold any bytes, and stays text.
std::string PlotSweep(const SweepResult& sweep, int64_t page_bytes, const std::string& subtitle);

}  // namespace kvtier::tools::replay
