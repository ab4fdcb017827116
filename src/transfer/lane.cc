#include "transfer/lane.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/access.h"
#include "core/status.h"
#include "transfer/planner.h"
#include "transfer/tuning.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kTableBytes = 4 * kMiB;
// Longer lists go in batches, so that two of them and the strips fit in half of the table ring.
constexpr int64_t kMaxBatchEntries = 192 * 1024;
static_assert(2 * kMaxBatchEntries * sizeof(int32_t) + KvGeometry::kMaxPlanes * sizeof(Strip) <=
              kTableBytes / 2);

const char* NameOf(Direction direction) {
  return direction == Direction::kLoad ? "kvtier load" : "kvtier backup";
}

absl::StatusOr<LaneStreams> CreateStreams(Backend& backend, Direction direction) {
  // High priority, because the link idles while a kernel of ours waits behind the model's.
  const auto create = [&](absl::string_view job) {
    return backend.CreateStream(StreamPriority::kHigh,
                                absl::StrCat(NameOf(direction), " ", job).c_str());
  };
  LaneStreams streams;
  KVTIER_ASSIGN_OR_RETURN(streams.link[0], create("link 0"));
  KVTIER_ASSIGN_OR_RETURN(streams.link[1], create("link 1"));
  for (int i = 0; i < (direction == Direction::kLoad ? kScatterStreams : kGatherStreams); ++i) {
    KVTIER_ASSIGN_OR_RETURN(streams.staging.emplace_back(), create(absl::StrCat("staging ", i)));
  }
  return streams;
}

// The default ring favours loads. A larger one is for longer kernels, which hold up both directions
// alike, so each gets half of the rest.
absl::StatusOr<StagingRing> CreateRing(Backend& backend, Direction direction, int64_t all_bytes) {
  const int stages = direction == Direction::kLoad ? kLoadStages : kBackupStages;
  const int64_t base = std::min(all_bytes, TransferEngineOptions().staging_bytes);
  return StagingRing::Create(
      backend, stages, base / (kLoadStages + kBackupStages) + (all_bytes - base) / 2 / stages);
}

int64_t CountRuns(const std::vector<int32_t>& entries) {
  int64_t runs = entries.empty() ? 0 : 1;
  for (size_t i = 1; i < entries.size(); ++i) runs += entries[i] != entries[i - 1] + 1;
  return runs;
}

int64_t& BytesOn(CopyPath path, LaneStats& stats) {
  if (path == CopyPath::kDirect) return stats.direct_bytes;
  return path == CopyPath::kStaged ? stats.staged_bytes : stats.mapped_bytes;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Lane>> Lane::Create(Backend& backend, Completions& completions,
                                                   Direction direction,
                                                   const TransferEngineOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(LaneStreams streams, CreateStreams(backend, direction));
  KVTIER_ASSIGN_OR_RETURN(StagingRing ring, CreateRing(backend, direction, options.staging_bytes));
  KVTIER_ASSIGN_OR_RETURN(TableRing tables, TableRing::Create(backend, kTableBytes));
  return std::unique_ptr<Lane>(new Lane(backend, completions, options, std::move(streams),
                                        std::move(ring), std::move(tables)));
}

Lane::Lane(Backend& backend, Completions& completions, const TransferEngineOptions& options,
           LaneStreams streams, StagingRing ring, TableRing tables)
    : backend_(backend),
      completions_(completions),
      path_(options.path),
      max_blocks_(options.max_kernel_blocks),
      streams_(std::move(streams)),
      ring_(std::move(ring)),
      table_bytes_(tables.bytes()),
      tables_(std::move(tables)) {}

absl::StatusOr<Transfer> Lane::Submit(const Topology& topology, const TransferRequest& request,
                                      Stream stream) {
  KVTIER_RETURN_IF_ERROR(backend_.CheckNotCapturing(stream));
  for (const IndexList* list : {&request.device, &request.host}) {
    if (!list->on_device() || list->size() <= 0) continue;
    const bool aligned = reinterpret_cast<uint64_t>(list->data()) % (list->is_int64() ? 8 : 4) == 0;
    if (!aligned || !backend_.KernelsReach(list->data())) {
      return InvalidArgument("the ", list == &request.host ? "host" : "device",
                             " list is not an aligned array in the memory of ",
                             backend_.info().name);
    }
  }
  const MutexLock lock(mutex_);
  KVTIER_ASSIGN_OR_RETURN(const CheckedLists lists, Check(request, topology, path_, seen_));
  if (lists.tokens == 0) return Transfer();

  Progress progress;
  KVTIER_ASSIGN_OR_RETURN(progress.ready, backend_.Record(stream, Timing::kUntimed));
  progress.fault = completions_.WaitForRoom(request.direction);
  if (absl::Status status = QueueBatches(topology, request, lists, progress); !status.ok()) {
    // There may be no event to hand to the caller, so the work that was queued ends here.
    for (const Stream own : streams_.link) backend_.Synchronize(own).IgnoreError();
    for (const Stream own : streams_.staging) backend_.Synchronize(own).IgnoreError();
    return status;
  }

  const int indices_per_page = request.unit == IndexUnit::kSlots ? topology.page_size : 1;
  QueuedTransfer& queued = progress.queued;
  queued.direction = request.direction;
  queued.layers = request.layers;
  queued.bytes = progress.moved.bytes();
  queued.profiler_range = backend_.BeginRange(NameOf(request.direction));
  queued.fault = progress.fault;
  queued.counters = &completions_.counters(request.direction);
  queued.device_limit = topology.device.pages * indices_per_page;
  queued.host_limit = topology.host.pages * indices_per_page;
  const double host_pages =
      lists.host.in_host_memory() ? static_cast<double>(lists.tokens) / topology.page_size : 0;
  queued.counters->AddQueued(progress.moved, host_pages, CountRuns(lists.host.entries));

  auto transfer = std::make_shared<TransferState>(std::move(queued));
  completions_.Watch(transfer);
  return Access::Make<Transfer>(std::move(transfer));
}

absl::Status Lane::QueueBatches(const Topology& topology, const TransferRequest& request,
                                const CheckedLists& lists, Progress& progress) {
  const auto [finer, coarser] =
      std::minmax(lists.device.tokens_per_entry, lists.host.tokens_per_entry);
  static_assert(kMaxBatchEntries >= KvGeometry::kMaxPageSize);
  const int64_t batch_tokens = kMaxBatchEntries * finer / coarser * coarser;
  if (lists.tokens <= batch_tokens) return QueueBatch(topology, request, lists, progress);
  for (int64_t& first = progress.first_token; first < lists.tokens; first += batch_tokens) {
    const int64_t tokens = std::min(batch_tokens, lists.tokens - first);
    KVTIER_RETURN_IF_ERROR(QueueBatch(
        topology, request,
        {lists.device.Slice(first, tokens), lists.host.Slice(first, tokens), tokens}, progress));
  }
  return absl::OkStatus();
}

absl::Status Lane::QueueBatch(const Topology& topology, const TransferRequest& request,
                              const CheckedLists& lists, Progress& progress) {
  const Plan plan = MakePlan(topology, request, lists, path_, ring_.stage_bytes());
  const int link = 1 - last_link_;
  const Stream stream = streams_.link[link];
  const int tokens_per_index = request.unit == IndexUnit::kPages ? topology.page_size : 1;
  LaunchContext context{
      .fault = progress.fault,
      .fault_position_offset = static_cast<int32_t>(progress.first_token / tokens_per_index),
      .max_blocks = max_blocks_};
  // The upload comes before the waits, so that it overlaps the transfer before.
  if (!plan.strips.empty()) KVTIER_RETURN_IF_ERROR(UploadTables(plan, lists, stream, context));
  if (last_end_) KVTIER_RETURN_IF_ERROR(backend_.Wait(stream, last_end_));
  KVTIER_RETURN_IF_ERROR(backend_.Wait(stream, progress.ready));
  KVTIER_ASSIGN_OR_RETURN(EventPtr start, backend_.Record(stream, Timing::kTimed));

  QueuedTransfer& queued = progress.queued;
  if (!queued.start) queued.start = start;
  queued.arrivals.clear();  // a layer has arrived only when its last batch has
  BurstQueuer queuer(backend_, streams_, ring_, request.direction, link, std::move(start), context);
  for (const Burst& burst : plan.bursts) {
    KVTIER_RETURN_IF_ERROR(queuer.Queue(burst));
    BytesOn(burst.path, progress.moved) += burst.bytes;
    if (burst.completes_layers != 0 && &burst != &plan.bursts.back()) {
      KVTIER_ASSIGN_OR_RETURN(EventPtr arrived, queuer.Join(Timing::kUntimed));
      queued.arrivals.push_back({burst.completes_layers, std::move(arrived)});
    }
  }
  KVTIER_ASSIGN_OR_RETURN(queued.end, queuer.Join(Timing::kTimed));
  last_end_ = queued.end;
  last_link_ = queuer.link();
  if (!plan.strips.empty()) tables_.KeepUntil(queued.end);
  return absl::OkStatus();
}

absl::Status Lane::UploadTables(const Plan& plan, const CheckedLists& lists, Stream stream,
                                LaunchContext& context) {
  const int64_t bytes = plan.strips.size() * sizeof(Strip) +
                        (lists.device.entries.size() + lists.host.entries.size()) * sizeof(int32_t);
  KVTIER_ASSIGN_OR_RETURN(const TableRing::Section section, tables_.Acquire(bytes));
  int64_t used = 0;
  const auto append = [&](const auto& table) -> const void* {
    const int64_t size = table.size() * sizeof(table[0]);
    std::memcpy(section.pinned + used, table.data(), size);
    return section.device + std::exchange(used, used + size);
  };
  const auto entries_of = [&](const CheckedList& list) {
    return list.in_host_memory() ? append(list.entries) : list.on_device.data();
  };
  context.strips = static_cast<const Strip*>(append(plan.strips));
  context.device_entries = entries_of(lists.device);
  context.host_entries = entries_of(lists.host);
  return backend_.Copy({section.device, section.pinned, bytes}, stream);
}

}  // namespace kvtier::internal
