#pragma once

#include <array>
#include <deque>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "kvtier/device.h"
#include "kvtier/transfer_engine.h"
#include "replay/files.h"

namespace kvtier::tools::replay {

// Writes compute, loads and backups as a Chrome trace, from the device's timestamps. Spans go to
// the file as they end, so a long run takes no more memory than a short one.
class Timeline {
 public:
  // Time counts from this call.
  static absl::StatusOr<std::unique_ptr<Timeline>> Create(const std::string& path,
                                                          const std::string& title,
                                                          const Device& device, Stream stream);

  // Each is thread-safe, and takes spans in the order in which they run.
  void AddCompute(std::string name, int64_t tokens, Event start, Event end);
  void AddTransfer(const TransferReport& report);

  // Writes the spans that have ended, without waiting for any.
  absl::Status Flush();
  // Call once all work has ended.
  absl::Status Finish();

 private:
  struct Span {
    std::string name;
    int64_t amount = 0;
    Event start;
    Event end;
  };
  struct Track {
    const char* name;
    const char* unit;
    std::deque<Span> pending;  // guarded by `mutex_`
    int64_t written_until_ns = 0;
  };
  enum TrackId { kCompute, kLoads, kBackups };

  Timeline() = default;
  void Add(TrackId track, Span span);
  absl::Status Emit(int track, const Span& span);

  std::unique_ptr<OutputFile> file_;
  Event origin_;
  std::mutex mutex_;
  std::array<Track, 3> tracks_ = {
      {{"compute", "tokens"}, {"loads", "bytes"}, {"backups", "bytes"}}};
};

}  // namespace kvtier::tools::replay
