#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "absl/status/status.h"
#include "kvtier/kv_cache.h"
#include "replay/stand_in_model.h"
#include "replay/workload.h"

namespace kvtier::tools::replay {

struct EngineCounts {
  int64_t finished_requests = 0;
  int64_t output_tokens = 0;
  int64_t steps = 0;
};

// A serving engine's scheduler, with continuous batching. A request is queued, then admitted in
// order once it is sure to fit, then runs one step for its prompt and one for each further token.
// With windows or states a prompt takes several steps.
// If the engine `prefetches`, a request asks storage when it is queued, and waits for all that
// storage has when it is admitted.
class Engine {
 public:
  // `workload`, `model` and `stream` must outlive the engine.
  Engine(KvCache cache, Workload& workload, StandInModel& model, Stream stream, int64_t concurrency,
         bool prefetches)
      : cache_(std::move(cache)),
        workload_(workload),
        model_(model),
        stream_(stream),
        concurrency_(concurrency),
        prefetches_(prefetches) {}

  // Queues one step. False once every request has finished.
  absl::StatusOr<bool> Advance();
  // Blocks until the model's work and the cache's have ended.
  absl::Status Drain() const;

  const EngineCounts& counts() const { return counts_; }

 private:
  struct Job {
    Request request;
    // The pages of all its tokens.
    int64_t pages = 0;
    Prefetch prefetch;
    Sequence sequence;
    // Tokens that have been through the model, and the model's hash of them.
    int64_t position = 0;
    uint64_t prefix = 0;
  };

  int64_t PagesFor(int64_t tokens) const;
  // The most device pages that `job` has in a group, with steps of up to one page.
  int64_t MostPages(const Job& job, int group) const;
  // The device pages of a group that the running requests cannot come to need.
  int64_t SparePages(int group) const;
  bool CanStart(const Job& job) const;
  // The prompt tokens that this step has room for, beyond one page for each request.
  int64_t PrefillRoom() const;

  absl::Status FillQueue();
  absl::Status Enqueue(Request request);
  absl::Status Admit();
  absl::Status RunStep();
  absl::Status Retire();

  KvCache cache_;
  Workload& workload_;
  StandInModel& model_;
  Stream stream_;
  int64_t concurrency_;
  bool prefetches_;

  bool workload_ended_ = false;
  std::deque<Job> queued_;
  std::vector<Job> running_;
  EngineCounts counts_;
};

}  // namespace kvtier::tools::replay
