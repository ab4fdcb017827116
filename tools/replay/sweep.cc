#include "replay/sweep.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>

#include "common/errors.h"
#include "kvtier/page_hasher.h"
#include "replay/conversations.h"
#include "replay/pool_sizes.h"
#include "replay/progress.h"
#include "replay/sweep_pool.h"

namespace kvtier::tools::replay {
namespace {

// A batch is long enough to pay for its threads, and short enough to keep memory flat.
constexpr size_t kBatchKeys = 1 << 15;
constexpr size_t kBatchRequests = 1 << 10;

struct KeyedRequest {
  std::vector<PageKey> keys;
  // How many of them may be hits: whole pages of the prompt that leave a token to compute.
  int64_t matchable = 0;
  int64_t number = 0;
  int64_t conversation = 0;
};

struct Trial {
  Routing routing;
  std::vector<SweepPool> pools{};
  int64_t hit_pages = 0;

  absl::Status Play(const KeyedRequest& request) {
    const int64_t turn = routing == Routing::kSticky ? request.conversation : request.number;
    ASSIGN_OR_RETURN(const int64_t hit,
                     pools[turn % pools.size()].Play(request.keys, request.matchable));
    hit_pages += hit;
    return absl::OkStatus();
  }
};

// Each group's pages, which are all 0 in a pool that is too small for one state.
std::vector<int64_t> Shares(const Model& model, const SweepResult& sweep, int64_t pages) {
  return DivideHost(model, pages, sweep.sequence_tokens)
      .value_or(std::vector<int64_t>(model.geometry.groups().size()));
}

// Divides `pages` among the replicas, as evenly as they go.
absl::StatusOr<Trial> CreateTrial(const Model& model, const SweepResult& sweep,
                                  const SweepResult::Curve& curve, int64_t pages) {
  const int64_t pools = curve.routing == Routing::kShared ? 1 : sweep.replicas;
  if (pages < pools) {
    return BadInput(pages, " pages are fewer than one for each of ", pools, " replicas");
  }
  Trial trial{curve.routing};
  for (int64_t i = 0; i < pools; ++i) {
    const std::vector<int64_t> shares = Shares(model, sweep, pages / pools + (i < pages % pools));
    ASSIGN_OR_RETURN(SweepPool pool, SweepPool::Create(model.geometry, shares, curve.policy));
    trial.pools.push_back(std::move(pool));
  }
  return trial;
}

// Empty at the workload's end.
absl::StatusOr<std::vector<KeyedRequest>> ReadBatch(Workload& workload, const PageHasher& hasher,
                                                    int page_size, Conversations& conversations,
                                                    SweepResult& totals) {
  std::vector<KeyedRequest> batch;
  for (size_t keys = 0; keys < kBatchKeys && batch.size() < kBatchRequests;) {
    ASSIGN_OR_RETURN(const std::optional<Request> request, workload.Next());
    if (!request) break;
    KeyedRequest& keyed = batch.emplace_back();
    ASSIGN_OR_RETURN(keyed.keys, hasher.Keys(request->tokens));
    keyed.matchable = (request->prompt_tokens - 1) / page_size;
    keys += keyed.keys.size();
    keyed.number = totals.requests++;
    if (totals.replicas > 0) keyed.conversation = conversations.Of(*request);
    totals.input_tokens += request->prompt_tokens;
  }
  return batch;
}

absl::Status PlayBatch(const std::vector<KeyedRequest>& batch, std::vector<Trial>& trials) {
  std::atomic<size_t> next = 0;
  const auto work = [&]() -> absl::Status {
    for (size_t trial = next++; trial < trials.size(); trial = next++) {
      for (const KeyedRequest& request : batch) RETURN_IF_ERROR(trials[trial].Play(request));
    }
    return absl::OkStatus();
  };
  std::vector<std::future<absl::Status>> helpers;
  while (helpers.size() + 1 <
         std::min<size_t>(std::thread::hardware_concurrency(), trials.size())) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  absl::Status status = work();
  for (auto& helper : helpers) status.Update(helper.get());
  return status;
}

}  // namespace

const char* NameOf(Routing routing) {
  if (routing == Routing::kShared) return "shared";
  return routing == Routing::kRoundRobin ? "round-robin" : "sticky";
}

absl::StatusOr<SweepResult> Sweep(const Options& options, const Model& model) {
  const ModelGeometry& geometry = model.geometry;
  ASSIGN_OR_RETURN(const std::unique_ptr<Workload> workload,
                   OpenWorkload(options.workload, kChatTokens));
  ASSIGN_OR_RETURN(const PageHasher hasher, PageHasher::Create({.model = options.model}, geometry));

  SweepResult result{.workload = workload->name(), .replicas = options.replicas.value_or(0)};
  std::vector<int64_t>& sizes = result.host_pages;
  for (const PoolSize& size : options.sweep) {
    ASSIGN_OR_RETURN(sizes.emplace_back(), At("--sweep", size.InPages(model.page_bytes())));
    if (model.geometry.groups().size() > 1 &&
        sizes.back() > kMostDividedBytes / model.page_bytes()) {
      return BadInput("--sweep: a size is above the limit of ", FormatBytes(kMostDividedBytes),
                      " for a model with several layer groups");
    }
  }
  std::sort(sizes.begin(), sizes.end());
  sizes.erase(std::unique(sizes.begin(), sizes.end()), sizes.end());
  ASSIGN_OR_RETURN(result.sequence_tokens, SequenceTokens(options, model, *workload));
  for (const int64_t pages : sizes) {
    result.group_pages.push_back(Shares(model, result, pages));
  }

  std::vector<Trial> trials;
  for (const EvictionPolicy policy : {EvictionPolicy::kLru, EvictionPolicy::kLearned}) {
    if (options.eviction.value_or(policy) != policy) continue;
    for (const Routing routing : {Routing::kShared, Routing::kRoundRobin, Routing::kSticky}) {
      if (routing != Routing::kShared && result.replicas == 0) continue;
      result.curves.push_back({policy, routing});
      for (const int64_t pages : sizes) {
        ASSIGN_OR_RETURN(Trial trial,
                         At("--sweep", CreateTrial(model, result, result.curves.back(), pages)));
        trials.push_back(std::move(trial));
      }
    }
  }

  Conversations conversations(options.workload.block_tokens.value_or(kDefaultBlockTokens));
  for (Progress progress;;) {
    ASSIGN_OR_RETURN(const std::vector<KeyedRequest> batch,
                     ReadBatch(*workload, hasher, geometry.page_size(), conversations, result));
    if (batch.empty()) break;
    RETURN_IF_ERROR(PlayBatch(batch, trials));
    progress.Update(workload->fraction_done(), result.requests);
  }
  result.notes = workload->notes();
  if (result.group_pages[0][0] == 0) {
    result.notes.warnings.push_back(absl::StrCat(
        "sizes too small for one state of ", FormatBytes(model.state_bytes()), " have no hits"));
  }
  result.conversations = conversations.count();
  for (size_t i = 0; i < trials.size(); ++i) {
    result.curves[i / sizes.size()].hit_tokens.push_back(trials[i].hit_pages *
                                                         geometry.page_size());
  }
  return result;
}

}  // namespace kvtier::tools::replay
