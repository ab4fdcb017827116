#include "cache/step_state.h"

#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {

StepState::~StepState() {
  const std::lock_guard lock(cache->mutex);
  if (!open) return;
  for (const Transfer& load : loads) {
    if (load.Wait(stream).ok()) continue;
    if (const absl::Status status = load.Await(); !status.ok()) cache->monitor->Fail(status);
  }
  Close(cache->RecordOrWait(stream));
  for (const StepRow& row : rows) row.sequence->DropPages(cache->PagesFor(row.sequence->computed));
}

absl::Status StepState::Commit(Stream commit_stream) {
  std::vector<StepRow> ended;
  const std::lock_guard lock(cache->mutex);
  if (!open) return absl::FailedPreconditionError("the step has ended");
  KVTIER_RETURN_IF_ERROR(cache->monitor->status());
  Backend& backend = cache->backend;
  KVTIER_RETURN_IF_ERROR(backend.CheckNotCapturing(commit_stream));

  // The step's end stands for all that it waited for, even if the caller read nothing.
  if (commit_stream != stream) {
    KVTIER_RETURN_IF_ERROR(backend.CheckNotCapturing(stream));
    KVTIER_ASSIGN_OR_RETURN(const EventPtr prepared, backend.Record(stream, Timing::kUntimed));
    KVTIER_RETURN_IF_ERROR(backend.Wait(commit_stream, prepared));
  }
  for (const Transfer& load : loads) KVTIER_RETURN_IF_ERROR(load.Wait(commit_stream));
  KVTIER_ASSIGN_OR_RETURN(const EventPtr end, backend.Record(commit_stream, Timing::kUntimed));
  Close(end);

  std::optional<CacheTier::WriteId> write;
  BackupBatch backup(*cache);
  for (const StepRow& row : rows) {
    row.sequence->computed += row.tokens;
    row.sequence->Publish(write, backup);
  }
  backup.StartOrDrop();
  ended.swap(rows);
  return absl::OkStatus();
}

void StepState::Close(const EventPtr& end) {
  for (const StepRow& row : rows) {
    row.sequence->last_use = end;
    row.sequence->has_run = true;
    row.sequence->in_step = false;
  }
  loads.clear();
  open = false;
}

}  // namespace kvtier::internal
