#pragma once

#include <string>

#include "replay/model.h"
#include "replay/options.h"
#include "replay/replay.h"
#include "replay/sweep.h"

namespace kvtier::tools::replay {

// What a run was asked to do.
struct Setup {
  Options options;
  Model model;
};

// A summary for people, or with --json one object on one line.
std::string Report(const Setup& setup, const ReplayResult& result);
std::string Report(const Setup& setup, const SweepResult& result);

// The model, its share on this rank, and its pages, in a line.
std::string DescribeModel(const Setup& setup);

}  // namespace kvtier::tools::replay
