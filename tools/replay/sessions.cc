#include "replay/sessions.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/errors.h"

namespace kvtier::tools::replay {

absl::Status SessionClues::Add(const TraceRow& row, const RowReader& reader) {
  if (row.session.empty()) return absl::OkStatus();
  Previous now{.input_length = row.input_length};
  if (!row.ids.empty()) now.opening_id = now.first_id = row.ids.front();
  const auto [entry, is_first] = previous_.try_emplace(row.session, now);
  if (is_first) return absl::OkStatus();
  now.opening_id = entry->second.opening_id;
  const Previous before = std::exchange(entry->second, now);

  const bool repeats =
      now.first_id && (now.first_id == before.first_id || now.first_id == before.opening_id);
  // A whole prompt that outgrows a partial first block gets another id for it.
  const bool may_have_grown =
      before.input_length < row.block_tokens && now.input_length > before.input_length;
  if (repeats && label_line_ == 0) label_line_ = row.line;
  if ((row.delay || !(repeats || may_have_grown)) && turn_line_ == 0) turn_line_ = row.line;
  if (label_line_ == 0 || turn_line_ == 0) return absl::OkStatus();
  return BadInput(reader.Place(row.line), ": session_id could mean two things. Line ", label_line_,
                  " repeats the start of an earlier row of its session, but line ", turn_line_,
                  " has a delay or starts anew. Give --sessions labels if each row is a whole ",
                  "prompt, or --sessions turns if it holds only a turn's new tokens, as in AIPerf");
}

void InterleaveTurns(std::deque<TraceRow>& rows) {
  absl::flat_hash_map<std::string, double> latest;
  std::vector<double> times;
  for (const TraceRow& row : rows) {
    const auto previous = row.session.empty() ? latest.end() : latest.find(row.session);
    if (previous == latest.end() && !row.timestamp) return;
    const double time =
        previous == latest.end()
            ? *row.timestamp
            : std::max(previous->second,
                       row.timestamp.value_or(previous->second + row.delay.value_or(0)));
    latest[row.session] = time;
    times.push_back(time);
  }
  for (size_t i = 0; i < rows.size(); ++i) rows[i].timestamp = times[i];
  std::ranges::stable_sort(rows, {}, &TraceRow::timestamp);
}

}  // namespace kvtier::tools::replay
