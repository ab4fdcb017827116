#include "replay/timeline.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/errors.h"
#include "common/json_line.h"

namespace kvtier::tools::replay {
namespace {

std::string NameEvent(absl::string_view kind, int thread, const std::string& name) {
  return absl::StrFormat(R"({"name": "%s", "ph": "M", "pid": 1, "tid": %d, "args": {"name": %s}})",
                         kind, thread, JsonLine(name));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Timeline>> Timeline::Create(const std::string& path,
                                                           const std::string& title,
                                                           const Device& device, Stream stream) {
  std::unique_ptr<Timeline> timeline(new Timeline);
  ASSIGN_OR_RETURN(timeline->file_, OutputFile::Create(path));
  ASSIGN_OR_RETURN(timeline->origin_, device.Record(stream));
  RETURN_IF_ERROR(timeline->origin_.Await());
  timeline->file_->Append("{\"traceEvents\": [\n" + NameEvent("process_name", 1, title));
  for (int track : {kCompute, kLoads, kBackups}) {
    timeline->file_->Append(",\n" +
                            NameEvent("thread_name", track + 1, timeline->tracks_[track].name));
  }
  return timeline;
}

void Timeline::AddCompute(std::string name, int64_t tokens, Event start, Event end) {
  Add(kCompute, {std::move(name), tokens, std::move(start), std::move(end)});
}

void Timeline::AddTransfer(const TransferReport& report) {
  if (!report.status.ok()) return;
  const bool load = report.direction == Direction::kLoad;
  Add(load ? kLoads : kBackups, {load ? "load" : "backup", report.bytes, report.start, report.end});
}

void Timeline::Add(TrackId track, Span span) {
  const std::lock_guard lock(mutex_);
  tracks_[track].pending.push_back(std::move(span));
}

absl::Status Timeline::Flush() {
  for (int track : {kCompute, kLoads, kBackups}) {
    std::deque<Span>& pending = tracks_[track].pending;
    for (std::unique_lock lock(mutex_); !pending.empty(); lock.lock()) {
      const absl::Status ended = pending.front().end.Await(absl::ZeroDuration());
      if (absl::IsDeadlineExceeded(ended)) break;
      RETURN_IF_ERROR(ended);
      const Span span = std::move(pending.front());
      pending.pop_front();
      lock.unlock();
      RETURN_IF_ERROR(Emit(track, span));
    }
  }
  return absl::OkStatus();
}

absl::Status Timeline::Emit(int track, const Span& span) {
  ASSIGN_OR_RETURN(const absl::Duration start, span.start.Since(origin_));
  ASSIGN_OR_RETURN(const absl::Duration length, span.end.Since(span.start));
  // CUDA gives times as floats. Late in a run their rounding would make neighbours overlap, and
  // viewers drop such spans.
  int64_t& until = tracks_[track].written_until_ns;
  const int64_t start_ns = std::max(absl::ToInt64Nanoseconds(start), until);
  until = std::max(absl::ToInt64Nanoseconds(start + length), start_ns);
  file_->Append(absl::StrFormat(
      ",\n"
      R"({"name": %s, "cat": "%s", "ph": "X", "pid": 1, "tid": %d, "ts": %.3f, "dur": %.3f, )"
      R"("args": {"%s": %d}})",
      JsonLine(span.name), tracks_[track].name, track + 1, start_ns / 1e3, (until - start_ns) / 1e3,
      tracks_[track].unit, span.amount));
  return absl::OkStatus();
}

absl::Status Timeline::Finish() {
  RETURN_IF_ERROR(Flush());
  file_->Append("\n]}\n");
  return file_->Commit();
}

}  // namespace kvtier::tools::replay
