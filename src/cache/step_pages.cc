#include "cache/step_pages.h"

#include <cassert>

#include "cache/backup_batch.h"
#include "core/status.h"

namespace kvtier::internal {

void StepPages::AskSharedLoad(absl::Span<const EntryId> host_entries) {
  PageTier& host = group_.host();
  for (const EntryId id : host_entries) {
    if (has_one_row_ || shared_loads_.insert(id).second) load_sources_.push_back(host[id].page());
  }
  host.CollectWrites(host_entries, load_waits_);
}

void StepPages::AskLoad(absl::Span<const EntryId> host_entries) {
  AskLoad(group_.host().PagesOf(host_entries), nullptr);
  group_.host().CollectWrites(host_entries, load_waits_);
}

void StepPages::AskLoad(Pages host_pages, const FencePtr& write) {
  if (host_pages.empty()) return;
  load_sources_.insert(load_sources_.end(), host_pages.begin(), host_pages.end());
  load_waits_.Add(write);
}

void StepPages::AskCopy(PageId page, bool is_found) {
  copy_sources_.push_back(page);
  copies_found_page_ |= is_found;
}

void StepPages::AwaitWrites(absl::Span<const EntryId> entries) {
  group_.device().CollectWrites(entries, found_writes_);
}

absl::Status StepPages::Acquire(std::vector<Transfer>& loads) {
  PageTier& device = group_.device();
  const int64_t copies = std::ssize(copy_sources_);
  KVTIER_RETURN_IF_ERROR(MakeRoom(std::ssize(load_sources_) + copies + fresh_count_));
  KVTIER_ASSIGN_OR_RETURN(OwnedPages loaded, device.Take(std::ssize(load_sources_)));
  KVTIER_ASSIGN_OR_RETURN(OwnedPages fresh, device.Take(copies + fresh_count_));
  KVTIER_RETURN_IF_ERROR(QueueWaits(fresh.ids(), loads));
  if (copies > 0) KVTIER_RETURN_IF_ERROR(QueueCopies(fresh.ids().first(copies)));
  if (loaded.size() > 0) KVTIER_RETURN_IF_ERROR(QueueLoad(loaded.ids(), loads));

  loaded_left_ = loaded_ = loaded.Release();
  fresh_left_ = fresh_ = fresh.Release();
  copies_left_ = Take(fresh_left_, copies);
  return absl::OkStatus();
}

absl::Status StepPages::MakeRoom(int64_t pages) {
  if (pages == 0) return absl::OkStatus();
  PageTier& device = group_.device();
  if (pages > device.available()) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the batch needs ", pages, " more device pages, but ", device.available(), " can be had"));
  }
  device.MakeRoom(pages, [&](absl::Span<const EntryId> victims) {
    if (group_.backup_policy() == BackupPolicy::kWriteBack) WriteBack(group_, victims);
  });
  return absl::OkStatus();
}

absl::Status StepPages::QueueWaits(Pages fresh, std::vector<Transfer>& loads) {
  if (!fresh.empty()) group_.device().CollectUses(fresh, waits_);
  for (const FencePtr& write : found_writes_) {
    // A copy reads all layers at once.
    const Transfer* load = copies_found_page_ ? nullptr : group_.link().FindLoad(write);
    load != nullptr ? loads.push_back(*load) : waits_.Add(write);
  }
  return WaitInStream(stream_, waits_);
}

absl::Status StepPages::QueueCopies(Pages copies) {
  DeviceLink& link = group_.link();
  absl::Status status =
      link.ops().CopyBlocks(group_.engine().device_pool(), copy_sources_, copies, stream_);
  // Even a call that failed may have queued a part.
  copy_end_ = link.RecordOrWait(stream_);
  group_.device().NoteUse(copy_sources_, copy_end_);
  group_.device().NoteUse(copies, copy_end_);
  return status;
}

absl::Status StepPages::QueueLoad(Pages loaded, std::vector<Transfer>& loads) {
  DeviceLink& link = group_.link();
  group_.device().CollectUses(loaded, load_waits_);
  KVTIER_ASSIGN_OR_RETURN(load_end_,
                          link.Load(group_.engine(), load_sources_, loaded, load_waits_));
  group_.host().NoteUse(load_sources_, load_end_);
  loads.push_back(*link.FindLoad(load_end_));
  return absl::OkStatus();
}

StepPages::Pages StepPages::Take(Pages& left, int64_t count) {
  assert(count <= std::ssize(left));
  const Pages taken = left.first(count);
  left.remove_prefix(count);
  return taken;
}

}  // namespace kvtier::internal
