#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/time/clock.h"
#include "cache/backup_batch.h"
#include "cache/step_state.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

// Prepares one step in three stages: plan what each row needs, do all that can fail, and only then
// change the sequences.
class StepPreparer {
 public:
  explicit StepPreparer(StepState& step)
      : step_(step), cache_(*step.cache), plans_(step.rows.size()) {}

  absl::Status Run() {
    for (size_t i = 0; i < plans_.size(); ++i) Plan(step_.rows[i], plans_[i]);
    absl::Status status = Acquire();
    if (!status.ok()) {
      Undo();
      return status;
    }
    for (size_t i = 0; i < plans_.size(); ++i) Apply(step_.rows[i], plans_[i]);
    if (!copy_sources_.empty()) MergeDuplicates(cache_);
    step_.open = true;
    return status;
  }

 private:
  struct RowPlan {
    // The length of the device chain before pages that have come since the match were attached.
    int64_t chain_before = 0;
    // The pages before this one that are not on the device are loaded as entries, which rows share.
    int64_t shared_end = 0;
    bool copies_last_page = false;
  };

  void Plan(const StepRow& row, RowPlan& plan) {
    SequenceState& sequence = *row.sequence;
    plan.chain_before = std::ssize(sequence.device);
    if (!sequence.resident()) {
      PlanLoad(sequence, plan);
    } else if (row.tokens > 0 && sequence.computed % cache_.page_size != 0) {
      PlanWriteToLastPage(sequence, plan);
    }
    if (!sequence.has_run) {
      cache_.device.CollectWrites(sequence.device, found_writes_);
    } else if (sequence.last_use) {
      waits_.push_back(sequence.last_use);
    }
    fresh_count_ += cache_.PagesFor(row.length()) - cache_.PagesFor(sequence.computed);
  }

  void PlanLoad(SequenceState& sequence, RowPlan& plan) {
    const int64_t on_host = std::ssize(sequence.host);
    plan.shared_end = std::min(on_host, sequence.full_pages());
    cache_.device.Attach(sequence.device, absl::MakeSpan(sequence.keys).first(plan.shared_end));
    const int64_t first = std::ssize(sequence.device);
    const bool alone = step_.rows.size() == 1;
    for (int64_t i = first; i < on_host; ++i) {
      const EntryId id = sequence.host[i];
      if (alone || i >= plan.shared_end || planned_loads_.insert(id).second) {
        load_sources_.push_back(cache_.host.table()[id].page);
      }
    }
    cache_.host.CollectWrites(absl::MakeSpan(sequence.host).subspan(first), source_writes_);
    if (sequence.parked.empty()) return;
    load_sources_.insert(load_sources_.end(), sequence.parked.begin(), sequence.parked.end());
    source_writes_.push_back({sequence.parked_write, std::nullopt});
  }

  void PlanWriteToLastPage(const SequenceState& sequence, RowPlan& plan) {
    const PageId page = sequence.pages.back();
    if (sequence.IsPrivate(sequence.full_pages())) {
      const int owners = cache_.shared_pages.owners(page);
      if (owners == 1 || ++writers_[page] == owners) {
        const auto uses = cache_.shared_pages.former_uses(page);
        waits_.insert(waits_.end(), uses.begin(), uses.end());
        return;
      }
    }
    plan.copies_last_page = true;
    copies_found_page_ |= !sequence.has_run;
    copy_sources_.push_back(page);
    ++fresh_count_;
  }

  absl::Status Acquire() {
    CacheTier& device = cache_.device;
    const int64_t needed = std::ssize(load_sources_) + fresh_count_;
    if (needed > device.available()) {
      return absl::ResourceExhaustedError(absl::StrCat("the batch needs ", needed,
                                                       " more device pages, but ",
                                                       device.available(), " can be had"));
    }
    if (needed > 0) {
      const std::vector<EntryId> victims = device.EvictFor(needed);
      if (cache_.backup_policy == BackupPolicy::kWriteBack) WriteBack(cache_, victims);
      device.Free(victims);
      KVTIER_ASSIGN_OR_RETURN(
          loaded_, device.allocator().Allocate(std::ssize(load_sources_), cache_.load_gate));
      KVTIER_ASSIGN_OR_RETURN(fresh_, device.allocator().Allocate(fresh_count_, step_.stream));
    }
    KVTIER_RETURN_IF_ERROR(QueueWaits());
    if (!copy_sources_.empty()) KVTIER_RETURN_IF_ERROR(QueueCopies());
    return load_sources_.empty() ? absl::OkStatus() : QueueLoad();
  }

  absl::Status QueueWaits() {
    for (const Write& write : found_writes_) {
      // A copy reads all layers at once.
      if (write.load && !copies_found_page_) {
        step_.loads.push_back(*write.load);
      } else {
        waits_.push_back(write.end);
      }
    }
    absl::flat_hash_set<const EventState*> queued;
    for (const EventPtr& event : waits_) {
      if (!queued.insert(event.get()).second) continue;
      KVTIER_RETURN_IF_ERROR(cache_.backend.Wait(step_.stream, event));
    }
    return absl::OkStatus();
  }

  // The copies go to the first of the fresh pages.
  absl::Status QueueCopies() {
    const auto copies = absl::MakeConstSpan(fresh_).first(copy_sources_.size());
    absl::Status status =
        cache_.ops.CopyBlocks(cache_.engine.device_pool(), copy_sources_, copies, step_.stream);
    // Even a call that failed may have queued a part.
    copy_end_ = cache_.RecordOrWait(step_.stream);
    cache_.device.allocator().NoteUse(copy_sources_, copy_end_);
    next_fresh_ = copies.size();
    return status;
  }

  absl::Status QueueLoad() {
    const absl::Time queued = absl::Now();
    for (const Write& write : source_writes_) {
      KVTIER_RETURN_IF_ERROR(cache_.backend.Wait(cache_.load_gate, write.end));
    }
    KVTIER_ASSIGN_OR_RETURN(const Transfer load,
                            cache_.engine.Load(load_sources_, loaded_, cache_.load_gate));
    cache_.monitor->Watch(load, Direction::kLoad, queued);
    const EventPtr end = EndOf(load);
    cache_.host.allocator().NoteUse(load_sources_, end);
    load_write_ = cache_.device.AddWrite({end, load});
    step_.loads.push_back(load);
    return absl::OkStatus();
  }

  void Undo() {
    cache_.device.allocator().Release(loaded_).IgnoreError();
    cache_.device.allocator().Release(fresh_, copy_end_).IgnoreError();
    for (size_t i = 0; i < plans_.size(); ++i) {
      cache_.device.Shrink(step_.rows[i].sequence->device, plans_[i].chain_before);
    }
  }

  void Apply(const StepRow& row, const RowPlan& plan) {
    SequenceState& sequence = *row.sequence;
    if (!sequence.resident()) {
      ApplyLoad(sequence, plan);
    } else if (plan.copies_last_page) {
      const int64_t last = sequence.full_pages();
      if (sequence.IsPrivate(last))
        cache_.shared_pages.RemoveOwner(sequence.pages[last], copy_end_);
      sequence.LetGo(cache_.device, sequence.device, last);
      sequence.pages[last] = fresh_[next_copy_++];
    } else if (row.tokens > 0 && sequence.computed % cache_.page_size != 0) {
      cache_.shared_pages.Forget(sequence.pages.back());
    }
    const int64_t more = cache_.PagesFor(row.length()) - std::ssize(sequence.pages);
    const auto fresh = absl::MakeSpan(fresh_).subspan(next_fresh_, more);
    sequence.pages.insert(sequence.pages.end(), fresh.begin(), fresh.end());
    next_fresh_ += more;
    sequence.suspended = false;
    sequence.in_step = true;
  }

  void ApplyLoad(SequenceState& sequence, const RowPlan& plan) {
    CacheTier& device = cache_.device;
    const auto keys = absl::MakeConstSpan(sequence.keys).first(plan.shared_end);
    // Earlier rows may have brought some.
    device.Attach(sequence.device, keys);
    const auto missing = keys.subspan(sequence.device.size());
    device.Insert(sequence.device, missing,
                  absl::MakeSpan(loaded_).subspan(next_loaded_, missing.size()), load_write_);
    next_loaded_ += missing.size();
    for (size_t i = sequence.pages.size(); i < keys.size(); ++i) {
      sequence.pages.push_back(device.table()[sequence.device[i]].page);
    }
    while (!sequence.resident()) sequence.pages.push_back(loaded_[next_loaded_++]);

    cache_.host.Shrink(sequence.host, plan.shared_end);
    cache_.host.allocator().Release(sequence.parked).IgnoreError();
    sequence.parked.clear();
    sequence.parked_write = nullptr;
  }

  StepState& step_;
  CacheState& cache_;
  std::vector<RowPlan> plans_;

  std::vector<PageId> load_sources_;
  absl::flat_hash_set<EntryId> planned_loads_;
  std::vector<Write> source_writes_;
  std::vector<PageId> copy_sources_;
  // How many owners of each shared page write to it in this step. The last needs no copy.
  absl::flat_hash_map<PageId, int> writers_;
  bool copies_found_page_ = false;
  int64_t fresh_count_ = 0;
  // The writes of pages that rows found on the device, and what else the stream waits for.
  std::vector<Write> found_writes_;
  std::vector<EventPtr> waits_;

  std::vector<PageId> loaded_;
  std::vector<PageId> fresh_;
  EventPtr copy_end_;
  CacheTier::WriteId load_write_ = 0;
  size_t next_loaded_ = 0;
  size_t next_copy_ = 0;
  size_t next_fresh_ = 0;
};

absl::Status CheckRows(const StepState& step) {
  absl::flat_hash_set<const SequenceState*> seen;
  seen.reserve(step.rows.size());
  for (size_t i = 0; i < step.rows.size(); ++i) {
    const StepRow& row = step.rows[i];
    if (!seen.insert(row.sequence.get()).second) {
      return InvalidArgument("batch[", i, "] repeats a sequence");
    }
    if (row.sequence->in_step) {
      return absl::FailedPreconditionError(
          absl::StrCat("batch[", i, "] is in another step; commit or drop that first"));
    }
    if (const int64_t most = kMaxTokens - row.sequence->computed;
        row.tokens < 0 || row.tokens > most) {
      return CheckRange(absl::StrCat("batch[", i, "].tokens"), row.tokens, 0, most);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status PrepareStep(StepState& step) {
  KVTIER_RETURN_IF_ERROR(step.cache->monitor->status());
  KVTIER_RETURN_IF_ERROR(CheckRows(step));
  KVTIER_RETURN_IF_ERROR(step.cache->backend.CheckNotCapturing(step.stream));
  return StepPreparer(step).Run();
}

}  // namespace kvtier::internal
