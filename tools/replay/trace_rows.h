#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "replay/trace_file.h"
#include "replay/workload.h"

namespace kvtier::internal {
class Document;
}

namespace kvtier::tools::replay {

// One line of a trace.
struct TraceRow {
  int64_t line = 0;
  int64_t input_length = 0;
  int64_t output_length = 0;
  // One for each block from the input's start. The input may go on past them.
  std::vector<uint64_t> ids{};
  int64_t block_tokens = 0;
  // Empty if it has none.
  std::string session{};
  // In milliseconds: from the trace's start, and after the session's previous turn.
  std::optional<double> timestamp{};
  std::optional<double> delay{};
};

// Reads the lines of a trace in the format of Mooncake and AIPerf.
class RowReader {
 public:
  RowReader(TraceFile file, const WorkloadOptions& options)
      : file_(std::move(file)), options_(options) {}

  // Nothing at the end.
  absl::StatusOr<std::optional<TraceRow>> Next();

  // Such as "trace.jsonl:12".
  std::string Place(int64_t line) const;
  // Keeps the first line's for each `cause`.
  void Warn(int64_t line, const std::string& cause);

  const TraceFile& file() const { return file_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  absl::StatusOr<TraceRow> Parse(const internal::Document& line);
  absl::Status ReadIds(const internal::Document& line, TraceRow& row);

  TraceFile file_;
  WorkloadOptions options_;
  bool has_rows_ = false;
  std::vector<std::string> warnings_;
};

}  // namespace kvtier::tools::replay
