// KvCache and its handles.
#include <nanobind/stl/string.h>

#include <algorithm>

#include "absl/time/clock.h"
#include "docstrings.h"
#include "keys.h"
#include "kvtier/kv_cache.h"
#include "pools.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

using PyCache = Handle<KvCache>;
using PyPrefetch = Handle<Prefetch, Closing::kQuick>;
using PyPrefix = Handle<Prefix, Closing::kQuick>;
using PySequence = Handle<Sequence, Closing::kQuick>;

struct OpenStep {
  Device device;
  // The stream that prepared the step, which must outlive it.
  std::shared_ptr<void> stream;
  Step step;
};
using PyStep = Handle<OpenStep, Closing::kQuick>;

const std::initializer_list<const char*> kTiers = {"device", "host"};

nb::object HitRecord(const Hit& hit) {
  return Record("Hit", {{"device_tokens", hit.device_tokens},
                        {"host_tokens", hit.host_tokens},
                        {"storage_tokens", hit.storage_tokens}});
}

nb::object TierRecord(const TierStats& tier) {
  return Record("TierStats", {{"pages", tier.pages},
                              {"free_pages", tier.free_pages},
                              {"evictable_pages", tier.evictable_pages},
                              {"cached_pages", tier.cached_pages},
                              {"hit_tokens", tier.hit_tokens},
                              {"evictions", tier.evictions}});
}

nb::object LatencyRecord(const LatencyHistogram& latency) {
  return Record("LatencyHistogram", {{"counts", ToList(latency.counts)},
                                     {"sum_seconds", absl::ToDoubleSeconds(latency.sum)}});
}

// A path or a server's message may be any bytes.
nb::object ToText(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size()).attr("decode")("errors"_a = "replace");
}

nb::object StorageRecord(const StorageStats& storage) {
  nb::list levels;
  for (const StoreLevelStats& level : storage.levels) {
    levels.append(Record("StoreLevelStats", {{"name", ToText(level.name)},
                                             {"failing", level.failing},
                                             {"queued_pages", level.queued_pages},
                                             {"unstored_pages", level.unstored_pages},
                                             {"errors", level.errors},
                                             {"last_error", ToText(level.last_error)}}));
  }
  return Record("StorageStats", {{"queued_pages", storage.queued_pages},
                                 {"prefetch_pages", storage.prefetch_pages},
                                 {"hit_tokens", storage.hit_tokens},
                                 {"stored_pages", storage.stored_pages},
                                 {"dropped_stores", storage.dropped_stores},
                                 {"failed_stores", storage.failed_stores},
                                 {"fetched_pages", storage.fetched_pages},
                                 {"failed_fetches", storage.failed_fetches},
                                 {"store_latency", LatencyRecord(storage.store_latency)},
                                 {"fetch_latency", LatencyRecord(storage.fetch_latency)},
                                 {"levels", levels}});
}

nb::object Stats(const PyCache& self) {
  const CacheStats stats = self->stats();
  nb::list groups;
  for (const GroupStats& group : stats.groups) {
    groups.append(Record("GroupStats", {{"device", TierRecord(group.device)},
                                        {"host", TierRecord(group.host)},
                                        {"dropped_backups", group.dropped_backups}}));
  }
  return Record("CacheStats", {{"requests", stats.requests},
                               {"input_tokens", stats.input_tokens},
                               {"device", TierRecord(stats.device)},
                               {"host", TierRecord(stats.host)},
                               {"storage", StorageRecord(stats.storage)},
                               {"dropped_backups", stats.dropped_backups},
                               {"backup_latency", LatencyRecord(stats.backup_latency)},
                               {"load_latency", LatencyRecord(stats.load_latency)},
                               {"transfers", ToRecord(stats.transfers)},
                               {"groups", groups},
                               {"backup_waits", stats.backup_waits}});
}

template <auto kCall>
auto OnTokens(const PyCache& self, nb::handle token_list, nb::handle scope_object) {
  const auto cache = self.Get();
  const std::vector<Token> tokens = ReadInt32s("tokens", token_list);
  const RequestScope scope = ReadScope(scope_object);
  return Unlocked([&] { return ((*cache).*kCall)(tokens, scope); });
}

template <auto kCall>
PyPrefix FindPrefix(const PyCache& self, nb::handle tokens, nb::handle scope) {
  return PyPrefix(OnTokens<kCall>(self, tokens, scope));
}

void Wait(const PyPrefetch& self, nb::handle timeout) {
  const auto prefetch = self.Get();
  AwaitInterruptibly([&](absl::Duration slice) { return prefetch->Await(slice); },
                     ReadTimeout(timeout));
}

// Prefetch::Take ends the fetch, so the part of the wait that a signal may end comes before it.
PyPrefix Take(const PyPrefetch& self, nb::handle timeout) {
  const auto prefetch = self.Get();
  const absl::Duration limit = ReadTimeout(timeout);
  const absl::Time deadline = absl::Now() + limit;
  if (limit > absl::ZeroDuration()) prefetch->Expedite();
  AwaitInterruptibly([&](absl::Duration slice) {
    const absl::Duration left = deadline - absl::Now();
    const absl::Status status = prefetch->Await(std::min(slice, left));
    return left <= slice ? absl::OkStatus() : status;
  });
  return PyPrefix(Unlocked([&] { return prefetch->Take(absl::ZeroDuration()); }));
}

PySequence Begin(const PyCache& self, PyPrefix& prefix) {
  const auto cache = self.Get();
  Prefix taken = std::move(*prefix.Get());
  prefix.Close();
  return PySequence(Check(cache->Begin(std::move(taken))));
}

// `sequences` keeps what the items borrow.
std::vector<StepItem> ReadBatch(nb::handle batch,
                                std::vector<std::shared_ptr<Sequence>>& sequences) {
  std::vector<StepItem> items;
  for (const nb::handle row : ReadItems("batch", batch)) {
    int64_t tokens = 0;
    if (!nb::isinstance<nb::tuple>(row) || nb::len(row) != 2 ||
        !nb::isinstance<PySequence>(row[0]) || !nb::try_cast(row[1], tokens)) {
      Refuse("batch[", items.size(), "] is ", nb::repr(row).c_str(),
             "; it must be a tuple of a Sequence and a number of tokens");
    }
    sequences.push_back(nb::cast<const PySequence&>(row[0]).Get());
    items.emplace_back(*sequences.back(), tokens);
  }
  return items;
}

nb::list PagesNeeded(const PyCache& self, nb::handle batch) {
  const auto cache = self.Get();
  std::vector<std::shared_ptr<Sequence>> sequences;
  const std::vector<StepItem> items = ReadBatch(batch, sequences);
  return ToList(Unlocked([&] { return cache->PagesNeeded(items); }));
}

void Append(const PyCache& self, nb::handle sequence_list, nb::handle tokens) {
  std::vector<std::shared_ptr<Sequence>> kept;
  std::vector<const Sequence*> sequences;
  for (const nb::handle sequence : ReadItems("sequences", sequence_list)) {
    if (!nb::isinstance<PySequence>(sequence)) {
      Refuse("sequences[", kept.size(), "] is ", nb::repr(sequence).c_str(),
             "; it must be a Sequence");
    }
    sequences.push_back(kept.emplace_back(nb::cast<const PySequence&>(sequence).Get()).get());
  }
  Check(self->Append(sequences, ReadInt32s("tokens", tokens)));
}

int64_t AvailablePagesIn(const PyCache& self, int group) {
  const int64_t groups = std::ssize(self->pools());
  if (group < 0 || group >= groups)
    Refuse("group is ", group, "; it must be from 0 to ", groups - 1);
  return self->available_pages(group);
}

PyStep Prepare(const PyCache& self, nb::handle batch, nb::handle stream_object) {
  const auto cache = self.Get();
  std::vector<std::shared_ptr<Sequence>> sequences;
  const std::vector<StepItem> items = ReadBatch(batch, sequences);
  const Device& device = cache->device_pool().device();
  const StreamArgument stream(device, stream_object);
  PyStep step(OpenStep{device, ShareWithLibrary(nb::borrow(stream_object)),
                       Unlocked([&] { return cache->Prepare(items, stream.get()); })});
  stream.Join();
  return step;
}

// A tensor in host memory for a step to fill.
Tensor Output(const char* name, nb::handle object, int rank, bool may_be_int64 = false) {
  Tensor tensor = Tensor::Borrow(name, object);
  tensor.ExpectOn(kHost);
  tensor.ExpectWritable();
  if (tensor.rank() != rank || !tensor.IsContiguous() || !tensor.HoldsIndices() ||
      (tensor.bytes() == 8 && !may_be_int64)) {
    tensor.Refuse(absl::StrCat("it must be contiguous, ", rank, "-D and of int32",
                               may_be_int64 ? " or int64" : ""));
  }
  return tensor;
}

template <typename T = int32_t>
absl::Span<T> SpanOf(const Tensor& tensor) {
  return absl::MakeSpan(reinterpret_cast<T*>(tensor.data), tensor.Elements());
}

void OnStream(const PyStep& self, nb::handle stream_object,
              absl::FunctionRef<absl::Status(const Step&, Stream)> wait) {
  const auto open = self.Get();
  const StreamArgument stream(open->device, stream_object);
  Check(wait(open->step, stream.get()));
  stream.Join();
}

void BindStep(nb::module_& module) {
  Class<PyStep, AnyHandle>(module, "Step")
      .def_prop_ro("rows", [](const PyStep& self) { return self->step.rows(); })
      .def_prop_ro("tokens", [](const PyStep& self) { return self->step.tokens(); })
      .def_prop_ro("max_pages", [](const PyStep& self) { return self->step.max_pages(); })
      .def_prop_ro("total_pages", [](const PyStep& self) { return self->step.total_pages(); })
      .def(
          "fill_page_tables",
          [](const PyStep& self, nb::handle object, PageId padding, int group) {
            const Tensor tables = Output("tables", object, 2);
            Check(self->step.FillPageTables(SpanOf(tables), tables.shape[1], padding, group));
          },
          "tables"_a, nb::kw_only(), "padding"_a = 0, "group"_a = 0)
      .def(
          "fill_page_tables_csr",
          [](const PyStep& self, nb::handle offsets, nb::handle pages, int group) {
            Check(self->step.FillPageTablesCsr(SpanOf(Output("offsets", offsets, 1)),
                                               SpanOf(Output("pages", pages, 1)), group));
          },
          "offsets"_a, "pages"_a, nb::kw_only(), "group"_a = 0)
      .def(
          "fill_lengths",
          [](const PyStep& self, nb::handle lengths) {
            Check(self->step.FillLengths(SpanOf(Output("lengths", lengths, 1))));
          },
          "lengths"_a)
      .def(
          "fill_slots",
          [](const PyStep& self, nb::handle object, int group) {
            const Tensor slots = Output("slots", object, 1, /*may_be_int64=*/true);
            Check(slots.bytes() == 8 ? self->step.FillSlots(SpanOf<int64_t>(slots), group)
                                     : self->step.FillSlots(SpanOf(slots), group));
          },
          "slots"_a, nb::kw_only(), "group"_a = 0)
      .def(
          "fill_positions",
          [](const PyStep& self, nb::handle object) {
            const Tensor positions = Output("positions", object, 1, /*may_be_int64=*/true);
            Check(positions.bytes() == 8 ? self->step.FillPositions(SpanOf<int64_t>(positions))
                                         : self->step.FillPositions(SpanOf(positions)));
          },
          "positions"_a)
      .def(
          "fill_query_offsets",
          [](const PyStep& self, nb::handle offsets) {
            Check(self->step.FillQueryOffsets(SpanOf(Output("offsets", offsets, 1))));
          },
          "offsets"_a)
      .def(
          "fill_states",
          [](const PyStep& self, nb::handle sources, nb::handle targets, int group) {
            Check(self->step.FillStates(SpanOf(Output("sources", sources, 1)),
                                        SpanOf(Output("targets", targets, 1)), group));
          },
          "sources"_a, "targets"_a, nb::kw_only(), "group"_a)
      .def(
          "wait",
          [](const PyStep& self, nb::handle stream) {
            OnStream(self, stream, [](const Step& step, Stream on) { return step.Wait(on); });
          },
          "stream"_a = nb::none())
      .def(
          "wait_layer",
          [](const PyStep& self, int layer, nb::handle stream) {
            OnStream(self, stream,
                     [layer](const Step& step, Stream on) { return step.WaitLayer(layer, on); });
          },
          "layer"_a, nb::kw_only(), "stream"_a = nb::none())
      .def(
          "commit",
          [](const PyStep& self, nb::handle stream_object) {
            const auto open = self.Get();
            const Stream stream = StreamArgument(open->device, stream_object).get();
            Unlocked([&] { return open->step.Commit(stream); });
          },
          "stream"_a = nb::none());
}

void BindSequence(nb::module_& module) {
  Class<PyPrefetch, AnyHandle>(module, "Prefetch")
      .def("done", [](const PyPrefetch& self) { return self->done(); })
      .def("wait", Wait, "timeout"_a = nb::none())
      .def("expedite", [](const PyPrefetch& self) { self->Expedite(); })
      .def("take", Take, "timeout"_a = nb::none());

  Class<PyPrefix, AnyHandle>(module, "Prefix")
      .def_prop_ro("hit", [](const PyPrefix& self) { return HitRecord(self->hit()); })
      .def_prop_ro("cached_tokens", [](const PyPrefix& self) { return self->cached_tokens(); })
      .def(
          "truncate", [](const PyPrefix& self, int64_t tokens) { Check(self->Truncate(tokens)); },
          "tokens"_a)
      .def("catch_up", [](const PyPrefix& self) {
        const auto prefix = self.Get();
        return Unlocked([&] { return prefix->CatchUp(); });
      });

  Class<PySequence, AnyHandle>(module, "Sequence")
      .def_prop_ro("hit", [](const PySequence& self) { return HitRecord(self->hit()); })
      .def_prop_ro("cached_tokens", [](const PySequence& self) { return self->cached_tokens(); })
      .def_prop_ro("computed_tokens",
                   [](const PySequence& self) { return self->computed_tokens(); })
      .def_prop_ro("known_tokens", [](const PySequence& self) { return self->known_tokens(); })
      .def_prop_ro("pages", [](const PySequence& self) { return ToList(self->pages()); })
      .def(
          "pages_in", [](const PySequence& self, int group) { return ToList(self->pages(group)); },
          "group"_a)
      .def_prop_ro("next_step_tokens",
                   [](const PySequence& self) { return self->next_step_tokens(); })
      .def_prop_ro("suspended", [](const PySequence& self) { return self->suspended(); })
      .def("check", [](const PySequence& self) { Check(self->status()); })
      .def(
          "append",
          [](const PySequence& self, nb::handle tokens) {
            Check(self->Append(ReadInt32s("tokens", tokens)));
          },
          "tokens"_a)
      .def(
          "truncate", [](const PySequence& self, int64_t tokens) { Check(self->Truncate(tokens)); },
          "tokens"_a)
      .def("fork", [](const PySequence& self) { return PySequence(Check(self->Fork())); })
      .def("suspend", [](const PySequence& self) {
        const auto sequence = self.Get();
        Unlocked([&] { return sequence->Suspend(); });
      });
}

KvCache Create(const PyDevicePool& device_pool, const PyHostPool& host_pool,
               const KvCacheOptions& options) {
  return WithPools(device_pool, host_pool, [&](const DevicePool& device, const HostPool& host) {
    return KvCache::Create(device, host, options);
  });
}

KvCache Create(const ModelGeometry& model, nb::handle pool_list, const KvCacheOptions& options) {
  std::vector<std::shared_ptr<EitherPool>> kept;
  for (const nb::handle pair : ReadItems("pools", pool_list)) {
    if (!nb::isinstance<nb::tuple>(pair) || nb::len(pair) != 2 ||
        !nb::isinstance<PyDevicePool>(pair[0]) || !nb::isinstance<PyHostPool>(pair[1])) {
      Refuse("pools[", kept.size() / 2, "] is ", nb::repr(pair).c_str(),
             "; it must be a tuple of a DevicePool and a HostPool");
    }
    for (const nb::handle pool : pair) kept.push_back(nb::cast<const PyPool&>(pool).Get());
  }
  return Unlocked([&] {
    std::vector<GroupPools> pools;
    for (size_t i = 0; i < kept.size(); i += 2) {
      pools.push_back(
          {std::get<DevicePool>(kept[i]->value), std::get<HostPool>(kept[i + 1]->value)});
    }
    return KvCache::Create(model, pools, options);
  });
}

template <typename First, typename Second>
void Construct(PyCache* self, First first, Second second, nb::handle identity,
               const std::string& backup, const std::string& eviction, int64_t max_events,
               nb::handle staging_bytes, const std::string& path, int max_kernel_blocks,
               nb::handle store, int64_t max_queued_pages, int64_t max_prefetch_pages,
               nb::handle store_timeout, int fetch_threads) {
  KvCacheOptions options;
  options.identity = ReadIdentity(identity);
  options.backup = static_cast<BackupPolicy>(
      Choose("backup", backup, {"write_through", "write_back", "selective", "exclusive"}));
  options.eviction = ReadEviction(eviction);
  options.transfer = ReadTransferOptions(staging_bytes, path, max_kernel_blocks);
  options.max_events = max_events;
  const absl::Duration timeout = ReadDuration("store_timeout", store_timeout);
  options.storage = {store.is_none() ? nullptr : ReadStore("store", store), max_queued_pages,
                     max_prefetch_pages, timeout, fetch_threads};
  new (self) PyCache(Create(first, second, options));
}

template <typename First, typename Second>
void BindConstructor(Class<PyCache, AnyHandle>& cache, nb::arg first, nb::arg second) {
  cache.def("__init__", Construct<First, Second>, first, second, nb::kw_only(),
            "identity"_a = nb::none(), "backup"_a = "write_through", "eviction"_a = "learned",
            "max_events"_a = 0, "staging_bytes"_a = TransferEngineOptions().staging_bytes,
            "path"_a = "auto", "max_kernel_blocks"_a = 0, "store"_a = nb::none(),
            "max_queued_pages"_a = 0, "max_prefetch_pages"_a = 0,
            "store_timeout"_a = absl::ToDoubleSeconds(StorageOptions().timeout),
            "fetch_threads"_a = StorageOptions().fetch_threads);
}

}  // namespace

void BindCache(nb::module_& module) {
  BindSequence(module);
  BindStep(module);
  Class<PyCache, AnyHandle> cache_class(module, "KvCache", nb::is_weak_referenceable());
  BindConstructor<const PyDevicePool&, const PyHostPool&>(cache_class, "device_pool"_a,
                                                          "host_pool"_a);
  BindConstructor<const ModelGeometry&, nb::handle>(cache_class, "model"_a, "pools"_a);
  cache_class
      .def(
          "start_prefetch",
          [](const PyCache& self, nb::handle tokens, nb::handle scope) {
            return PyPrefetch(OnTokens<&KvCache::StartPrefetch>(self, tokens, scope));
          },
          "tokens"_a, nb::kw_only(), "scope"_a = nb::none())
      .def("match", FindPrefix<&KvCache::Match>, "tokens"_a, nb::kw_only(), "scope"_a = nb::none())
      .def("pin", FindPrefix<&KvCache::Pin>, "tokens"_a, nb::kw_only(), "scope"_a = nb::none())
      .def(
          "lookup",
          [](const PyCache& self, nb::handle tokens, nb::handle scope) {
            return HitRecord(OnTokens<&KvCache::Lookup>(self, tokens, scope));
          },
          "tokens"_a, nb::kw_only(), "scope"_a = nb::none())
      .def("begin", Begin, "prefix"_a)
      .def("prepare", Prepare, "batch"_a, nb::kw_only(), "stream"_a = nb::none())
      .def_prop_ro("available_pages", [](const PyCache& self) { return self->available_pages(); })
      .def("available_pages_in", AvailablePagesIn, "group"_a)
      .def("pages_needed", PagesNeeded, "batch"_a)
      .def("append", Append, "sequences"_a, "tokens"_a)
      .def(
          "set_weights_version",
          [](const PyCache& self, nb::handle version) {
            Check(self->SetWeightsVersion(ReadText("version", version)));
          },
          "version"_a)
      .def(
          "clear",
          [](const PyCache& self, const std::string& tier) {
            Check(self->Clear(static_cast<Tier>(Choose("tier", tier, kTiers))));
          },
          "tier"_a)
      .def(
          "drain",
          [](const PyCache& self, nb::handle timeout) {
            const auto cache = self.Get();
            AwaitInterruptibly([&](absl::Duration slice) { return cache->Drain(slice); },
                               ReadTimeout(timeout));
          },
          "timeout"_a = nb::none())
      .def(
          "flush",
          [](const PyCache& self, nb::handle timeout) {
            const auto status = std::make_shared<absl::Status>();
            RunInterruptibly([cache = self.Get(), limit = ReadTimeout(timeout), status] {
              *status = cache->Flush(limit);
            });
            Check(*status);
          },
          "timeout"_a = nb::none())
      .def("stats", Stats)
      .def("take_events", [](const PyCache& self) { return ToRecord(self->TakeEvents()); });
}

}  // namespace kvtier::python
