#include "cache/open_step.h"

#include <algorithm>
#include <cassert>

#include "cache/backup_batch.h"
#include "cache/demotion.h"
#include "cache/full_table.h"
#include "cache/step_pages.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr size_t kLookAhead = 4;

void PrefetchObject(const void* object, size_t bytes) {
  constexpr size_t kCacheLine = 64;
  for (size_t at = 0; at < bytes; at += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(object) + at);
  }
}

int64_t MostTokens(const OpenStep::Row& row) {
  return kMaxTokens - row.request->request().computed();
}

}  // namespace

absl::Status OpenStep::RefuseRow(size_t i) const {
  const Row& row = rows_[i];
  if (row.request->in_step()) {
    const auto earlier = rows().first(i);
    if (std::ranges::find(earlier, row.request, &Row::request) != earlier.end()) {
      return InvalidArgument("batch[", i, "] repeats a sequence");
    }
    return absl::FailedPreconditionError(
        absl::StrCat("batch[", i, "] is in another step; commit or drop that first"));
  }
  return CheckRange(absl::StrCat("batch[", i, "].tokens"), row.tokens, 0, MostTokens(row));
}

absl::Status OpenStep::Enter(Pages& pages) {
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  pages.reserve(cache_->groups().size());
  for (const auto& group : cache_->groups()) pages.emplace_back(*group, stream_, std::ssize(rows_));
  for (size_t i = 0; i < rows_.size(); ++i) {
    const Row& row = rows_[i];
    if (row.request->in_step() || row.tokens < 0 || row.tokens > MostTokens(row)) {
      absl::Status status = RefuseRow(i);
      Leave(i);
      return status;
    }
    row.request->EnterStep(row.tokens, absl::MakeSpan(pages));
  }
  return absl::OkStatus();
}

void OpenStep::Leave(size_t rows) {
  for (size_t i = 0; i < rows; ++i) rows_[i].request->LeaveStep();
}

// Rows also take the evictable pages that they find on the device.
absl::StatusOr<std::vector<int64_t>> OpenStep::CountPages() {
  std::vector<int64_t> counts;
  for (const auto& group : cache_->groups()) counts.push_back(group->device().table().evictable());
  Pages pages;
  KVTIER_RETURN_IF_ERROR(Enter(pages));
  for (size_t i = 0; i < counts.size(); ++i) {
    counts[i] += pages[i].asked() - cache_->groups()[i]->device().table().evictable();
  }
  Leave(rows_.size());
  return counts;
}

absl::Status OpenStep::Acquire(Pages& pages) {
  KVTIER_RETURN_IF_ERROR(CheckNotCapturing());
  for (const StepPages& group : pages) KVTIER_RETURN_IF_ERROR(group.CheckRoom());
  loads_.resize(pages.size());
  // Tails are short, so they go first. The full pages then arrive layer by layer.
  for (const bool full : {false, true}) {
    for (size_t i = 0; i < pages.size(); ++i) {
      if (cache_->groups()[i]->is_full() != full) continue;
      KVTIER_RETURN_IF_ERROR(pages[i].Acquire(loads_[i]));
    }
  }
  return absl::OkStatus();
}

absl::Status OpenStep::Open() {
  Pages pages;
  KVTIER_RETURN_IF_ERROR(Enter(pages));
  if (absl::Status status = Acquire(pages); !status.ok()) {
    for (StepPages& group : pages) group.GiveBack();
    Leave(rows_.size());
    return status;
  }

  for (StepPages& group : pages) group.Keep();
  sizes_.rows = std::ssize(rows_);
  for (Row& row : rows_) {
    row.request->TakeStep(row.tokens, absl::MakeSpan(pages));
    const Request& request = row.request->request();
    row.start = request.computed();
    const int64_t width = request.used_pages() + request.FreshPagesFor(row.tokens);
    sizes_.tokens += row.tokens;
    sizes_.max_pages = std::max(sizes_.max_pages, width);
    sizes_.total_pages += width;
  }
  assert(std::ranges::all_of(pages, &StepPages::all_taken));
  for (const auto& group : cache_->groups()) DemoteAhead(*group);
  return absl::OkStatus();
}

// A captured stream is refused even with nothing to wait for: a replay might have something.
absl::Status OpenStep::WaitLayer(int layer, Stream stream) const {
  KVTIER_RETURN_IF_ERROR(CheckRange("layer", layer, 0, cache_->model().layers() - 1));
  KVTIER_RETURN_IF_ERROR(cache_->link().backend().CheckNotCapturing(stream));
  for (const LayerPlace& place : cache_->model().PlacesOf(layer)) {
    for (const Transfer& load : loads_[place.group]) {
      KVTIER_RETURN_IF_ERROR(load.WaitLayer(place.layer, stream));
    }
  }
  return absl::OkStatus();
}

absl::Status OpenStep::Wait(Stream stream) const {
  KVTIER_RETURN_IF_ERROR(cache_->link().backend().CheckNotCapturing(stream));
  for (const std::vector<Transfer>& loads : loads_) {
    for (const Transfer& load : loads) KVTIER_RETURN_IF_ERROR(load.Wait(stream));
  }
  return absl::OkStatus();
}

absl::Status OpenStep::Commit(Stream commit_stream) {
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  Backend& backend = cache_->link().backend();
  KVTIER_RETURN_IF_ERROR(backend.CheckNotCapturing(commit_stream));

  // The step's end stands for all that it waited for, even if the caller read nothing.
  if (commit_stream != stream_) {
    KVTIER_RETURN_IF_ERROR(backend.CheckNotCapturing(stream_));
    KVTIER_ASSIGN_OR_RETURN(const EventPtr prepared, backend.Record(stream_, Timing::kUntimed));
    KVTIER_RETURN_IF_ERROR(backend.Wait(commit_stream, prepared));
  }
  for (const std::vector<Transfer>& loads : loads_) {
    for (const Transfer& load : loads) KVTIER_RETURN_IF_ERROR(load.Wait(commit_stream));
  }
  KVTIER_ASSIGN_OR_RETURN(const FencePtr end, backend.Record(commit_stream, Timing::kUntimed));

  absl::InlinedVector<BackupBatch, 1> backups;
  backups.reserve(loads_.size());
  for (const auto& group : cache_->groups()) backups.emplace_back(*group);
  for (const Row& row : rows_) row.request->CommitStep(row.tokens, end, absl::MakeSpan(backups));
  for (BackupBatch& backup : backups) backup.StartOrDrop();
  return absl::OkStatus();
}

void OpenStep::Abandon() {
  DeviceLink& link = cache_->link();
  for (const std::vector<Transfer>& loads : loads_) {
    for (const Transfer& load : loads) {
      if (load.Wait(stream_).ok()) continue;
      if (const absl::Status status = load.Await(); !status.ok()) link.monitor().Fail(status);
    }
  }
  AbandonBehind(link.RecordOrWait(stream_));
}

void OpenStep::AbandonWithoutStream() {
  DeviceLink& link = cache_->link();
  if (const absl::Status status = link.backend().Synchronize(); !status.ok()) {
    link.monitor().Fail(status);
  }
  AbandonBehind(nullptr);
}

void OpenStep::AbandonBehind(const FencePtr& end) {
  for (size_t i = 0; i < rows_.size(); ++i) {
    // The rows of a large step do not fit in the processor's cache.
    if (i + 3 * kLookAhead < rows_.size()) {
      PrefetchObject(rows_[i + 3 * kLookAhead].request.get(), sizeof(LiveRequest));
      PrefetchObject(&rows_[i + 2 * kLookAhead].request->table(0), sizeof(FullTable));
      const auto pages = rows_[i + kLookAhead].pages(0).pages;
      if (!pages.empty()) __builtin_prefetch(&pages.back());
    }
    rows_[i].request->AbandonStep(end);
  }
}

}  // namespace kvtier::internal
