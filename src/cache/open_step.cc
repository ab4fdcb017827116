#include "cache/open_step.h"

#include <algorithm>
#include <cassert>

#include "cache/backup_batch.h"
#include "cache/step_pages.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr size_t kLookAhead = 4;

void PrefetchRow(const OpenStep::Row& row) {
  if (!row.pages.empty()) __builtin_prefetch(&row.pages.back());
  constexpr size_t kCacheLine = 64;
  for (size_t at = 0; at < sizeof(LiveRequest); at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(row.request.get()) + at);
  }
}

}  // namespace

absl::Status OpenStep::CheckRow(size_t i) const {
  const Row& row = rows_[i];
  if (row.request->in_step()) {
    const auto earlier = rows().first(i);
    if (std::ranges::find(earlier, row.request, &Row::request) != earlier.end()) {
      return InvalidArgument("batch[", i, "] repeats a sequence");
    }
    return absl::FailedPreconditionError(
        absl::StrCat("batch[", i, "] is in another step; commit or drop that first"));
  }
  const int64_t most = kMaxTokens - row.request->request().computed();
  if (row.tokens >= 0 && row.tokens <= most) return absl::OkStatus();
  return CheckRange(absl::StrCat("batch[", i, "].tokens"), row.tokens, 0, most);
}

absl::Status OpenStep::Open() {
  KVTIER_RETURN_IF_ERROR(cache_->link().status());
  StepPages pages(cache_->group(), stream_, std::ssize(rows_));
  size_t entered = 0;
  absl::Status status = [&] {
    for (; entered < rows_.size(); ++entered) {
      KVTIER_RETURN_IF_ERROR(CheckRow(entered));
      rows_[entered].request->EnterStep(rows_[entered].tokens, pages);
    }
    KVTIER_RETURN_IF_ERROR(CheckNotCapturing());
    return pages.Acquire(loads_);
  }();
  if (!status.ok()) {
    for (const Row& row : rows().first(entered)) row.request->LeaveStep();
    return status;
  }

  sizes_.rows = std::ssize(rows_);
  for (Row& row : rows_) {
    row.request->TakeStep(row.tokens, pages);
    row.start = row.request->request().computed();
    row.pages = row.request->table().pages();
    sizes_.tokens += row.tokens;
    sizes_.max_pages = std::max(sizes_.max_pages, std::ssize(row.pages));
    sizes_.total_pages += std::ssize(row.pages);
  }
  assert(pages.all_taken());
  return status;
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
  for (const Transfer& load : loads_) KVTIER_RETURN_IF_ERROR(load.Wait(commit_stream));
  KVTIER_ASSIGN_OR_RETURN(const FencePtr end, backend.Record(commit_stream, Timing::kUntimed));

  BackupBatch backup(cache_->group());
  for (const Row& row : rows_) row.request->CommitStep(row.tokens, end, backup);
  backup.StartOrDrop();
  return absl::OkStatus();
}

void OpenStep::Abandon() {
  DeviceLink& link = cache_->link();
  for (const Transfer& load : loads_) {
    if (load.Wait(stream_).ok()) continue;
    if (const absl::Status status = load.Await(); !status.ok()) link.monitor().Fail(status);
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
    if (i + kLookAhead < rows_.size()) PrefetchRow(rows_[i + kLookAhead]);
    rows_[i].request->AbandonStep(end);
  }
}

}  // namespace kvtier::internal
