#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "replay/trace_rows.h"

namespace kvtier::tools::replay {

// Tells what session_id means in a trace, from how each row follows its session's previous one.
class SessionClues {
 public:
  // Call it for each row, in order. An error once rows have spoken for both forms.
  absl::Status Add(const TraceRow& row, const RowReader& reader);

  // Whether a row has begun as an earlier one of its session did, as only whole prompts do.
  bool shows_labels() const { return label_line_ > 0; }

 private:
  struct Previous {
    // Of the session's first row, and of its latest.
    std::optional<uint64_t> opening_id;
    std::optional<uint64_t> first_id;
    int64_t input_length = 0;
  };

  absl::flat_hash_map<std::string, Previous> previous_;
  // The first row that spoke for each form, or 0.
  int64_t label_line_ = 0;
  int64_t turn_line_ = 0;
};

// AIPerf lists each session's turns together. This puts them in the order of their times, if every
// session starts with a timestamp. An answer counts as taking no time.
void InterleaveTurns(std::deque<TraceRow>& rows);

}  // namespace kvtier::tools::replay
