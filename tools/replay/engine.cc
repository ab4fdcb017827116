#include "replay/engine.h"

#include <algorithm>
#include <limits>

#include "common/errors.h"
#include "common/quantity.h"
#include "replay/pool_sizes.h"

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
  const int64_t page_size = cache_.model().page_size();
  return (tokens + page_size - 1) / page_size;
}

int64_t Engine::MostPages(const Job& job, int group) const {
  const LayerGroup& layers = cache_.model().groups()[group];
  if (layers.kind == GroupKind::kFull) return job.pages;
  if (layers.kind == GroupKind::kRecurrent) return kStatesOfARequest;
  return std::min(job.pages, layers.hit_pages() + 2);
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
  Job& job = queued_.emplace_back(Job{.request = std::move(request)});
  job.pages = PagesFor(job.request.tokens.size());
  for (int group = 0; group < std::ssize(cache_.pools()); ++group) {
    const DevicePool& pool = cache_.pools()[group].device;
    const int64_t pages = MostPages(job, group);
    if (pages <= pool.pages()) continue;
    const bool alone = cache_.pools().size() == 1;
    return BadInput(job.request.origin, ": a request of ", FormatCount(job.request.tokens.size()),
                    " tokens needs ", pages, " pages (",
                    FormatBytes(static_cast<double>(pages) * pool.geometry().page_bytes()),
                    "), but the device pool", alone ? "" : absl::StrCat(" of group ", group),
                    " has ", pool.pages(), "; raise --device-pages or --device-size",
                    alone ? "" : ", or change --sequence-tokens");
  }
  if (prefetches_) {
    ASSIGN_OR_RETURN(job.prefetch, cache_.StartPrefetch(job.request.prompt()));
  }
  return absl::OkStatus();
}

int64_t Engine::SparePages(int group) const {
  // Requests share their full pages, so those that they have are asked of the cache.
  const bool is_full = cache_.model().groups()[group].kind == GroupKind::kFull;
  int64_t pages = is_full ? cache_.available_pages(group) : cache_.pools()[group].device.pages();
  for (const Job& job : running_) {
    pages -= MostPages(job, group);
    if (is_full)
      pages += PagesFor(job.position > 0 ? job.position : job.sequence.hit().device_tokens);
  }
  return pages;
}

// A request waits until it can grow to its full length beside the others, so none is preempted.
bool Engine::CanStart(const Job& job) const {
  if (running_.empty()) return true;
  for (int group = 0; group < std::ssize(cache_.pools()); ++group) {
    if (MostPages(job, group) > SparePages(group)) return false;
  }
  return !job.request.awaits_answer || std::ranges::none_of(running_, [&](const Job& other) {
    return other.request.conversation == job.request.conversation;
  });
}

int64_t Engine::PrefillRoom() const {
  int64_t tokens = std::numeric_limits<int64_t>::max() / 2;
  for (int group = 0; group < std::ssize(cache_.pools()); ++group) {
    if (cache_.model().groups()[group].window == 0) continue;
    tokens =
        std::min({tokens, Budget().step_tokens, SparePages(group) * cache_.model().page_size()});
  }
  return tokens;
}

absl::Status Engine::Admit() {
  while (!queued_.empty() && running_.size() < concurrency_ && CanStart(queued_.front())) {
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
  const int64_t page_size = cache_.model().page_size();
  int64_t room = PrefillRoom();
  for (Job& job : running_) {
    ModelInput& input = inputs.emplace_back(ModelInput{.prefix = &job.prefix});
    if (job.position < job.request.prompt_tokens) {
      if (job.position == 0)
        input.reused = job.request.prompt().first(job.sequence.cached_tokens());
      const int64_t tokens = std::min(job.sequence.next_step_tokens(), room + page_size);
      room = std::max<int64_t>(0, room - (PagesFor(tokens) - 1) * page_size);
      input.fresh = job.request.prompt().subspan(job.position + input.reused.size(), tokens);
    } else {
      input.fresh = {&job.request.tokens[job.position], 1};
      RETURN_IF_ERROR(job.sequence.Append(input.fresh));
    }
    job.position += input.reused.size() + input.fresh.size();
    input.end = job.position;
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
