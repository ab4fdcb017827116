// A writer may change any cell meanwhile. So what looks wrong counts as damage only if a second
// look shows that nobody was at work there.

#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "core/status.h"
#include "storage/disk/page_queue.h"
#include "storage/disk/store_directory.h"
#include "storage/survey.h"

namespace kvtier::internal {
namespace {

// Ample for a writer to finish a header that it has begun, and to get on with a new file.
constexpr absl::Duration kHeaderPause = absl::Milliseconds(50);
constexpr absl::Duration kNewFilePause = absl::Milliseconds(500);
constexpr int64_t kBatchBytes = 64 * kMiB;
constexpr int64_t kBatchPages = 4096;
// A cell that is rewritten during each of these reads is left out.
constexpr int kMostReads = 3;

using Entries = std::vector<DiskSegment::Entry>;

class DiskSurvey {
 public:
  DiskSurvey(const StoreDirectory& directory, SurveyDepth depth, bool io_uring, StoreReport& report)
      : directory_(directory), depth_(depth), queue_(io_uring), report_(report) {}

  absl::Status AddSegment(const std::string& name) {
    const absl::StatusOr<std::unique_ptr<DiskSegment>> opened = OpenSettled(name);
    if (absl::IsNotFound(opened.status())) return absl::OkStatus();
    const int64_t length = InfoOf(name).st_size;
    *report_.used_bytes += length;
    if (absl::IsDataLoss(opened.status())) {
      AddDamage(report_, name, "the file's header is damaged, or was never finished");
      return absl::OkStatus();
    }
    KVTIER_RETURN_IF_ERROR(opened.status());
    const DiskSegment& segment = **opened;
    if (length < segment.shape().file_bytes() && directory_.Holds(segment)) {
      AddDamage(report_, name,
                absl::StrCat("the file was cut to ", length, " of its ",
                             segment.shape().file_bytes(), " bytes"));
    }

    KVTIER_ASSIGN_OR_RETURN(Entries entries, ReadIndex(segment));
    if (entries.empty()) return absl::OkStatus();
    if (depth_ == SurveyDepth::kPages) return AddPages(segment, std::move(entries));
    report_.pages[segment.shape().page_bytes] += std::ssize(entries);
    return absl::OkStatus();
  }

 private:
  // Zeros if the file is gone.
  struct stat InfoOf(const std::string& name) const {
    struct stat info {};
    stat(absl::StrCat(directory_.path(), "/", name).c_str(), &info);
    return info;
  }

  // A new file gets its header once all its space is claimed, so this waits while it grows.
  absl::StatusOr<std::unique_ptr<DiskSegment>> OpenSettled(const std::string& name) const {
    for (std::pair<ino_t, blkcnt_t> last = {0, -1};; absl::SleepFor(kNewFilePause)) {
      absl::StatusOr<std::unique_ptr<DiskSegment>> segment = directory_.OpenSegment(name);
      if (!absl::IsDataLoss(segment.status())) return segment;
      const struct stat info = InfoOf(name);
      const std::pair now(info.st_ino, info.st_blocks);
      if (std::exchange(last, now) == now) return segment;
    }
  }

  absl::StatusOr<Entries> ReadIndex(const DiskSegment& segment) {
    std::vector<int64_t> suspects;
    KVTIER_ASSIGN_OR_RETURN(Entries entries, segment.ReadIndex(&suspects));
    if (suspects.empty()) return entries;
    absl::SleepFor(kHeaderPause);
    std::vector<int64_t> bad_cells;
    KVTIER_ASSIGN_OR_RETURN(entries, segment.ReadIndex(&bad_cells));
    for (const int64_t cell : bad_cells) {
      if (!std::ranges::binary_search(suspects, cell)) continue;
      AddDamage(report_, PlaceOf(segment, cell),
                "the record's header is damaged, or its page lies past the file's end");
    }
    return entries;
  }

  absl::Status AddPages(const DiskSegment& segment, Entries entries) {
    const int64_t stride = segment.shape().cell_bytes();
    const size_t batch = std::clamp<int64_t>(kBatchBytes / stride, 1, kBatchPages);
    // Shared, since direct I/O on private memory can go astray when another thread forks.
    void* memory =
        mmap(nullptr, batch * stride, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return absl::ErrnoToStatus(errno, "cannot map memory for its pages");
    const absl::Cleanup unmap = [&] { munmap(memory, batch * stride); };

    for (int read = 0; read < kMostReads; ++read) {
      Entries rewritten;
      for (size_t first = 0; first < entries.size(); first += batch) {
        const auto some = absl::MakeConstSpan(entries).subspan(first, batch);
        const std::vector<absl::Status> results =
            CheckPages(segment, some, static_cast<std::byte*>(memory));
        for (size_t i = 0; i < some.size(); ++i) {
          KVTIER_RETURN_IF_ERROR(AddPage(segment, some[i], results[i], rewritten));
        }
      }
      entries = std::move(rewritten);
    }
    return absl::OkStatus();
  }

  // `memory` has a cell's room for each entry.
  std::vector<absl::Status> CheckPages(const DiskSegment& segment,
                                       absl::Span<const DiskSegment::Entry> entries,
                                       std::byte* memory) {
    const auto page = [&, shape = segment.shape()](size_t i) {
      return absl::MakeSpan(memory + i * shape.cell_bytes(), shape.page_bytes);
    };
    std::vector<absl::Status> results(entries.size());
    const auto finish_one = [&] {
      const auto [i, status] = queue_.Finish();
      results[i] = status;
      if (status.ok() && Checksum(page(i)) != entries[i].header.page_checksum) {
        results[i] = absl::DataLossError("the record's page is damaged");
      }
    };
    for (size_t i = 0; i < entries.size(); ++i) {
      while (!queue_.has_room()) finish_one();
      queue_.Start({i, /*write=*/false, &segment, entries[i].cell, page(i)});
    }
    while (!queue_.empty()) finish_one();
    return results;
  }

  // A writer clears a cell's header before it touches the page, and never repeats a stamp. So a
  // header that is the same after the read as before it stood throughout.
  absl::Status AddPage(const DiskSegment& segment, const DiskSegment::Entry& entry,
                       const absl::Status& result, Entries& rewritten) {
    if (result.ok()) {
      ++report_.pages[entry.header.page_bytes];
      return absl::OkStatus();
    }
    KVTIER_ASSIGN_OR_RETURN(const EncodedHeader bytes, segment.ReadHeader(entry.cell));
    absl::StatusOr<RecordHeader> header = DecodeHeader(bytes);
    if (!header.ok()) return absl::OkStatus();
    if (*header == entry.header) {
      AddDamage(report_, PlaceOf(segment, entry.cell), result.message());
    } else {
      rewritten.push_back({entry.cell, *std::move(header)});
    }
    return absl::OkStatus();
  }

  static std::string PlaceOf(const DiskSegment& segment, int64_t cell) {
    return absl::StrCat(segment.name(), ", cell ", cell);
  }

  const StoreDirectory& directory_;
  const SurveyDepth depth_;
  PageQueue queue_;
  StoreReport& report_;
};

absl::Status Walk(const DiskStoreOptions& options, SurveyDepth depth, StoreReport& report) {
  const FileCalls calls;
  KVTIER_ASSIGN_OR_RETURN(
      const StoreDirectory directory,
      StoreDirectory::Open(options.directory, {.direct_io = options.direct_io, .read_only = true},
                           calls));
  KVTIER_ASSIGN_OR_RETURN(const std::vector<std::string> names, directory.ListSegments());
  if (names.empty() && !directory.HasFormatFile()) {
    return absl::NotFoundError("the directory is empty, and not a store yet");
  }
  DiskSurvey survey(directory, depth, options.io_uring, report);
  for (const std::string& name : names) KVTIER_RETURN_IF_ERROR(survey.AddSegment(name));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoreReport> Survey(const DiskStoreOptions& options, SurveyDepth depth) {
  if (options.directory.find('\0') != std::string::npos) {
    return InvalidArgument("a disk store's directory must be a path without NUL");
  }
  StoreReport report{.name = "file://" + options.directory,
                     .kind = "disk",
                     .format_version = kFormatVersion,
                     .used_bytes = 0};
  if (options.bytes >= 0) report.capacity_bytes = options.bytes;
  const absl::Status status = Walk(options, depth, report);
  if (status.ok()) return report;
  return absl::Status(status.code(), absl::StrCat("cannot read the disk store ", options.directory,
                                                  ": ", status.message()));
}

}  // namespace kvtier::internal
