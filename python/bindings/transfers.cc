// The transfer engine.
#include <nanobind/stl/string.h>

#include <list>
#include <mutex>

#include "docstrings.h"
#include "pools.h"

namespace kvtier::python {
namespace {

using nb::literals::operator""_a;

// Keeps index tensors on the device alive until the transfers that read them have ended.
class ListKeeper {
 public:
  void Keep(const Event& end, std::shared_ptr<void> lists) {
    {
      std::lock_guard lock(mutex_);
      kept_.emplace_back(end, std::move(lists));
    }
    DropEnded();  // this transfer's end may have been reported already
  }

  void DropEnded() {
    std::lock_guard lock(mutex_);
    while (!kept_.empty() &&
           !absl::IsDeadlineExceeded(kept_.front().first.Await(absl::ZeroDuration()))) {
      kept_.pop_front();
    }
  }

 private:
  std::mutex mutex_;
  std::list<std::pair<Event, std::shared_ptr<void>>> kept_;
};

struct Engine {
  std::shared_ptr<ListKeeper> keeper;
  // Last, so that it has waited for its transfers when the lists go.
  TransferEngine engine;
};
using PyEngine = Handle<Engine>;

using Start = absl::FunctionRef<absl::StatusOr<Transfer>(
    const TransferEngine& engine, IndexList device, IndexList host, Stream stream, IndexUnit unit)>;

PyTransfer Submit(const PyEngine& self, nb::handle device_list, nb::handle host_list,
                  nb::handle stream_object, const std::string& unit_name, Start start) {
  const auto held = self.Get();
  const Device& device = held->engine.device_pool().device();
  const Stream stream = StreamArgument(device, stream_object).get();
  const Indices on_device("device", device_list, device.cuda_ordinal(), stream);
  const Indices on_host("host", host_list, device.cuda_ordinal(), stream);
  const auto unit = static_cast<IndexUnit>(Choose("unit", unit_name, {"pages", "slots"}));
  Transfer transfer =
      Unlocked([&] { return start(held->engine, on_device.list(), on_host.list(), stream, unit); });
  for (const Indices* indices : {&on_device, &on_host}) {
    if (indices->owner) held->keeper->Keep(transfer, ShareWithLibrary(indices->owner));
  }
  return PyTransfer({device, std::move(transfer)});
}

PyTransfer Backup(const PyEngine& self, nb::handle device, nb::handle host, nb::handle stream,
                  const std::string& unit) {
  return Submit(self, device, host, stream, unit,
                [](const TransferEngine& engine, IndexList from, IndexList to, Stream on,
                   IndexUnit in) { return engine.Backup(from, to, on, in); });
}

PyTransfer Load(const PyEngine& self, nb::handle host, nb::handle device, nb::handle stream,
                const std::string& unit, nb::handle layers) {
  std::optional<LayerRange> range;
  if (!layers.is_none()) {
    range.emplace();
    if (!PyRange_Check(layers.ptr()) || !layers.attr("step").equal(nb::int_(1)) ||
        !nb::try_cast(layers.attr("start"), range->begin) ||
        !nb::try_cast(layers.attr("stop"), range->end)) {
      Refuse("layers is ", nb::repr(layers).c_str(), "; it must be a range of adjacent layers");
    }
  }
  return Submit(
      self, device, host, stream, unit,
      [&](const TransferEngine& engine, IndexList to, IndexList from, Stream on, IndexUnit in) {
        return range ? engine.LoadLayers(from, to, *range, on, in) : engine.Load(from, to, on, in);
      });
}

nb::object ToRecord(const LaneStats& lane) {
  return Record("LaneStats", {{"transfers", lane.transfers},
                              {"failed_transfers", lane.failed_transfers},
                              {"direct_bytes", lane.direct_bytes},
                              {"staged_bytes", lane.staged_bytes},
                              {"mapped_bytes", lane.mapped_bytes},
                              {"busy_seconds", absl::ToDoubleSeconds(lane.busy_time)},
                              {"mean_run_pages", lane.mean_run_pages}});
}

}  // namespace

TransferEngineOptions ReadTransferOptions(nb::handle staging_bytes, const std::string& path,
                                          int max_kernel_blocks) {
  return {ReadBytes("staging_bytes", staging_bytes),
          static_cast<CopyPath>(Choose("path", path, {"auto", "direct", "staged", "mapped"})),
          max_kernel_blocks};
}

nb::object ToRecord(const TransferStats& stats) {
  return Record("TransferStats", {{"device_bytes", stats.device_bytes},
                                  {"staging_bytes", stats.staging_bytes},
                                  {"backup", ToRecord(stats.backup)},
                                  {"load", ToRecord(stats.load)}});
}

void BindTransfers(nb::module_& module) {
  Class<PyTransfer>(module, "Transfer")
      .def(
          "wait",
          [](const PyTransfer& self, nb::handle stream_object) {
            const auto held = self.Get();
            const StreamArgument stream(held->device, stream_object);
            Check(held->transfer.Wait(stream.get()));
            stream.Join();
          },
          "stream"_a = nb::none())
      .def(
          "wait_layer",
          [](const PyTransfer& self, int layer, nb::handle stream_object) {
            const auto held = self.Get();
            const StreamArgument stream(held->device, stream_object);
            Check(held->transfer.WaitLayer(layer, stream.get()));
            stream.Join();
          },
          "layer"_a, nb::kw_only(), "stream"_a = nb::none())
      .def("done",
           [](const PyTransfer& self) {
             const std::optional<absl::Status> status = self->transfer.Poll();
             if (status) Check(*status);
             return status.has_value();
           })
      .def(
          "synchronize",
          [](const PyTransfer& self, nb::handle timeout) {
            const auto held = self.Get();
            AwaitInterruptibly([&](absl::Duration slice) { return held->transfer.Await(slice); },
                               ReadTimeout(timeout));
          },
          "timeout"_a = nb::none());

  Class<PyEngine, AnyHandle>(module, "TransferEngine", nb::is_weak_referenceable())
      .def(
          "__init__",
          [](PyEngine* self, const PyDevicePool& device_pool, const PyHostPool& host_pool,
             nb::handle staging_bytes, const std::string& path, int max_kernel_blocks) {
            TransferEngineOptions options =
                ReadTransferOptions(staging_bytes, path, max_kernel_blocks);
            const auto keeper = std::make_shared<ListKeeper>();
            options.observer = [keeper](const TransferReport&) { keeper->DropEnded(); };
            const auto create = [&](const DevicePool& device, const HostPool& host) {
              return TransferEngine::Create(device, host, options);
            };
            new (self) PyEngine(Engine{keeper, WithPools(device_pool, host_pool, create)});
          },
          "device_pool"_a, "host_pool"_a, nb::kw_only(),
          "staging_bytes"_a = TransferEngineOptions().staging_bytes, "path"_a = "auto",
          "max_kernel_blocks"_a = 0)
      .def("backup", Backup, "device"_a, "host"_a, nb::kw_only(), "stream"_a = nb::none(),
           "unit"_a = "pages")
      .def("load", Load, "host"_a, "device"_a, nb::kw_only(), "stream"_a = nb::none(),
           "unit"_a = "pages", "layers"_a = nb::none())
      .def("stats", [](const PyEngine& self) { return ToRecord(self->engine.stats()); });
}

}  // namespace kvtier::python
