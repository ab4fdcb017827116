#include "cache/step_state.h"

#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {

StepState::~StepState() {
  std::shared_ptr<DeferredSteps> deferred_steps;  // outlives the lock
  const std::lock_guard lock(cache->mutex);
  if (!open) return;
  if (!deferred && absl::IsFailedPrecondition(cache->backend.CheckNotCapturing(stream))) {
    deferred_steps = cache->deferred_steps.lock();
  }
  if (deferred_steps) {
    StepState& heir = *deferred_steps->emplace_back(std::make_shared<StepState>(cache, stream));
    heir.rows.swap(rows);
    heir.loads.swap(loads);
    heir.open = heir.deferred = true;
    return;
  }
  Close(FindEnd());
  for (const StepRow& row : rows) row.sequence->DropPages(cache->PagesFor(row.sequence->computed));
}

EventPtr StepState::FindEnd() {
  if (deferred) {
    // The last KvCache handle is being dropped.
    if (const absl::Status status = cache->backend.Synchronize(); !status.ok()) {
      cache->monitor->Fail(status);
    }
    return nullptr;
  }
  for (const Transfer& load : loads) {
    if (load.Wait(stream).ok()) continue;
    if (const absl::Status status = load.Await(); !status.ok()) cache->monitor->Fail(status);
  }
  return cache->RecordOrWait(stream);
}

void AbandonDeferredSteps(CacheState& cache, Stream stream) {
  DeferredSteps abandoned;  // outlives the lock
  const std::lock_guard lock(cache.mutex);
  // The caller's handle keeps the list alive.
  DeferredSteps& steps = *cache.deferred_steps.lock();
  if (steps.empty() || !cache.backend.CheckNotCapturing(stream).ok()) return;
  for (std::shared_ptr<StepState>& step : steps) {
    if (step->stream != stream) continue;
    step->deferred = false;
    abandoned.push_back(std::move(step));
  }
  std::erase(steps, nullptr);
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
