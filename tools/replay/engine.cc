#include "replay/engine.h"

#include "common/errors.h"
#include "common/quantity.h"

namespace kvtier::tools::replay {

absl::StatusOr<bool> Engine::Advance() {
  RETURN_IF_ERROR(FillQueue());
  RETURN_IF_ERROR(Admit());
  if (running_.empty()) return false;
  RETURN_IF_ERROR(RunStep());
  RETURN_IF_ERROR(Retire());
  if (concurrency_ == 1 && running_.empty()) RETURN_IF_ERROR(Drain());
  return true;
}

absl::Status Engine::Drain() const {
  RETURN_IF_ERROR(cache_.device_pool().device().Synchronize(stream_));
  return cache_.Drain();
}

int64_t Engine::PagesFor(int64_t tokens) const {
  const int64_t page_size = cache_.device_pool().geometry().page_size();
  return (tokens + page_size - 1) / page_size;
}

absl::Status Engine::FillQueue() {
  while (!workload_ended_ && queued_.size() < concurrency_) {
    ASSIGN_OR_RETURN(std::optional<Request> request, workload_.Next());
    workload_ended_ = !request;
    if (request) RETURN_IF_ERROR(Enqueue(*std::move(request)));
  }
  return absl::OkStatus();
}

absl::Status Engine::Enqueue(Request request) {
  const DevicePool& pool = cache_.device_pool();
  const int64_t pages = PagesFor(request.tokens.size());
  if (pages > pool.pages()) {
    return BadInput(
        request.origin, ": a request of ", FormatCount(request.tokens.size()), " tokens needs ",
        pages, " pages (", FormatBytes(static_cast<double>(pages) * pool.geometry().page_bytes()),
        "), but the device pool has ", pool.pages(), "; raise --device-pages or --device-size");
  }
  Job& job = queued_.emplace_back(Job{.request = std::move(request), .pages = pages});
  if (prefetches_) {
    ASSIGN_OR_RETURN(job.prefetch, cache_.StartPrefetch(job.request.prompt()));
  }
  return absl::OkStatus();
}

int64_t Engine::PromisedPages() const {
  int64_t pages = 0;
  for (const Job& job : running_) {
    pages +=
        job.pages - PagesFor(job.position > 0 ? job.position : job.sequence.hit().device_tokens);
  }
  return pages;
}

// A request waits until it can grow to its full length beside the others, so none is preempted.
absl::Status Engine::Admit() {
  while (!queued_.empty() && running_.size() < concurrency_) {
    if (!running_.empty() && PromisedPages() + queued_.front().pages > cache_.available_pages())
      break;
    Job& job = running_.emplace_back(std::move(queued_.front()));
    queued_.pop_front();
    ASSIGN_OR_RETURN(Prefix found, prefetches_ ? job.prefetch.Take(absl::InfiniteDuration())
                                               : cache_.Match(job.request.prompt()));
    ASSIGN_OR_RETURN(job.sequence, cache_.Begin(std::move(found)));
  }
  return absl::OkStatus();
}

absl::Status Engine::RunStep() {
  std::vector<StepItem> batch;
  std::vector<ModelInput> inputs;
  batch.reserve(running_.size());
  inputs.reserve(running_.size());
  for (Job& job : running_) {
    ModelInput& input = inputs.emplace_back(ModelInput{.prefix = &job.prefix});
    if (job.position == 0) {
      input.reused = job.request.prompt().first(job.sequence.cached_tokens());
      input.fresh = job.request.prompt().subspan(input.reused.size());
    } else {
      input.fresh = {&job.request.tokens[job.position], 1};
      RETURN_IF_ERROR(job.sequence.Append(input.fresh));
    }
    job.position += input.reused.size() + input.fresh.size();
    batch.emplace_back(job.sequence, input.fresh.size());
  }

  ASSIGN_OR_RETURN(const Step step, cache_.Prepare(batch, stream_));
  RETURN_IF_ERROR(model_.Forward(step, inputs));
  ++counts_.steps;
  return step.Commit(stream_);
}

absl::Status Engine::Retire() {
  for (auto job = running_.begin(); job != running_.end();) {
    if (job->position < job->request.tokens.size()) {
      ++job;
      continue;
    }
    RETURN_IF_ERROR(At(job->request.origin, job->sequence.status()));
    ++counts_.finished_requests;
    counts_.output_tokens += job->request.output_tokens;
    job = running_.erase(job);
  }
  return absl::OkStatus();
}

}  // namespace kvtier::tools::replay
