// Transfers on an otherwise idle device.

#include <optional>

#include "absl/strings/str_cat.h"
#include "transfer_rig.h"

namespace kvtier::bench {
namespace {

// The rate of `transfer`, from its call to its end, against a plain copy of 1 GiB.
Result Rate(TransferRig& rig, Direction direction, const PagePairs& pairs,
            const std::function<Transfer()>& transfer) {
  const auto lane = [&] {
    return direction == Direction::kLoad ? rig.engine().stats().load : rig.engine().stats().backup;
  };
  const LaneStats before = lane();
  std::pair<double, double> seconds;
  rig.Checked(direction, pairs, [&] {
    seconds = Compare([&] { return Seconds([&] { Must(transfer().Await()); }); },
                      [&] { return rig.PlainCopySeconds(direction, kGiB); });
  });
  return {rig.BytesOf(pairs) / seconds.first / 1e9, kGiB / seconds.second / 1e9, "GB/s",
          PathsBetween(before, lane())};
}

Result WholeRate(TransferRig& rig, Direction direction, const PagePairs& pairs) {
  return Rate(rig, direction, pairs, [&] {
    return Must(
        direction == Direction::kLoad
            ? rig.engine().LoadLayers(pairs.host, pairs.device, {0, rig.layers()}, rig.stream())
            : rig.engine().Backup(pairs.device, pairs.host, rig.stream()));
  });
}

Result LayerwiseRate(TransferRig& rig, const PagePairs& pairs) {
  return Rate(rig, Direction::kLoad, pairs, [&] { return rig.LoadLayerwise(pairs); });
}

// As SGLang calls: token slots, the device's in device memory. A backup is one call. A load is one
// call for each layer, with the host's slots in device memory too.
Result SglangRate(TransferRig& rig, Direction direction) {
  const std::vector<int64_t> device_slots = SlotsOf(rig.runs().device, rig.page_size());
  const std::vector<int64_t> host_slots = SlotsOf(rig.runs().host, rig.page_size());
  const int64_t count = std::ssize(host_slots);
  const Buffer lists = Must(rig.device().Allocate(2 * count * 8));
  Must(rig.device().Copy(lists.as<int64_t>(), device_slots.data(), count * 8, rig.stream()));
  Must(rig.device().Copy(lists.as<int64_t>() + count, host_slots.data(), count * 8, rig.stream()));
  const IndexList device_list = IndexList::OnDevice(lists.as<int64_t>(), count);
  const IndexList host_list = IndexList::OnDevice(lists.as<int64_t>() + count, count);
  return Rate(rig, direction, rig.runs(), [&] {
    if (direction == Direction::kBackup) {
      return Must(rig.engine().Backup(device_list, host_slots, rig.stream(), IndexUnit::kSlots));
    }
    Transfer last;
    for (int layer = 0; layer < rig.layers(); ++layer) {
      last = Must(rig.engine().LoadLayers(host_list, device_list, {layer, layer + 1}, rig.stream(),
                                          IndexUnit::kSlots));
      Must(last.Wait(rig.stream()));
    }
    return last;
  });
}

Result Duplex(TransferRig& rig) {
  const PagePairs& loaded = rig.runs();
  const PagePairs& saved = rig.other_runs();
  const OwnedStream other = Must(rig.device().CreateStream());
  const auto both = [&] {
    const Transfer load =
        Must(rig.engine().LoadLayers(loaded.host, loaded.device, {0, rig.layers()}, rig.stream()));
    Must(Must(rig.engine().Backup(saved.device, saved.host, rig.stream())).Await());
    Must(load.Await());
  };
  const auto both_plain = [&] {
    rig.PlainCopy(Direction::kLoad, kGiB, rig.stream());
    rig.PlainCopy(Direction::kBackup, kGiB, other);
    Must(rig.device().Synchronize());
  };
  std::pair<double, double> seconds;
  rig.Checked(Direction::kBackup, saved, both);
  rig.Checked(Direction::kLoad, loaded, [&] {
    seconds = Compare([&] { return Seconds(both); }, [&] { return Seconds(both_plain); });
  });
  return {2 * rig.BytesOf(loaded) / seconds.first / 1e9, 2 * kGiB / seconds.second / 1e9, "GB/s"};
}

Result Latency(TransferRig& rig) {
  const PagePairs page = {{rig.runs().device[0]}, {rig.runs().host[0]}};
  std::pair<double, double> seconds;
  rig.Checked(Direction::kLoad, page, [&] {
    seconds = Compare(
        [&] {
          return Seconds(
              [&] { Must(Must(rig.engine().Load(page.host, page.device, rig.stream())).Await()); });
        },
        [&] { return rig.PlainCopySeconds(Direction::kLoad, rig.BytesOf(page)); }, {20, 501});
  });
  return {seconds.first * 1e6, seconds.second * 1e6, "us"};
}

Result Submit(TransferRig& rig) {
  std::vector<double> calling;
  std::vector<double> whole;
  const LaneStats before = rig.engine().stats().load;
  rig.Checked(Direction::kLoad, rig.runs(), [&] {
    for (int round = 0; round < 7; ++round) {
      whole.push_back(Seconds([&] {
        Transfer load;
        calling.push_back(Seconds([&] { load = rig.LoadLayerwise(rig.runs()); }));
        Must(load.Await());
      }));
    }
  });
  return {Median(calling) * 1e3, Median(whole) * 1e3, "ms",
          PathsBetween(before, rig.engine().stats().load)};
}

Result Pin(Context& context) {
  constexpr int64_t kBytes = 8 * kGiB;
  const KvGeometry geometry = Must(KvGeometry::Mha({.layers = 32, .kv_heads = 8, .head_dim = 128}));
  const DevicePool device_pool = Must(DevicePool::Create(context.device(), geometry, {.pages = 1}));
  const auto [ours, plain] = Compare(
      [&] {
        std::optional<HostPool> pool;
        return Seconds([&] { pool = Must(HostPool::Create(device_pool, {.bytes = kBytes})); });
      },
      [&] {
        Buffer buffer;
        return Seconds([&] { buffer = Must(context.device().AllocatePinned(kBytes)); });
      },
      {.warm_up = 0, .measured = 3});
  return {ours, plain, "s"};
}

// On the CPU device the plain copy is one memcpy.
Result CpuRate(Context& context, Direction direction) {
  auto& rig = context.Shared<TransferRig>("transfers/cpu", Must(Device::Open("cpu")),
                                          RigSpec{.host_bytes = 3 * kGiB});
  return WholeRate(rig, direction, rig.runs());
}

void AddShape(Suite& suite, const RigSpec& spec) {
  const auto add = [&](const std::string& name, Target target,
                       const std::function<Result(TransferRig&)>& run) {
    AddRigCase(suite, name, target, spec, run);
  };
  for (bool runs : {true, false}) {
    const std::string path =
        absl::StrCat("/", spec.shape, "/p", spec.page_size, runs ? "/runs" : "/shuffled");
    const auto pairs = runs ? &TransferRig::runs : &TransferRig::shuffled;
    add("backup" + path, RatioAtLeast(runs ? 0.95 : 0.88),
        [=](TransferRig& rig) { return WholeRate(rig, Direction::kBackup, (rig.*pairs)()); });
    add("load" + path, RatioAtLeast(runs ? 0.95 : 0.88),
        [=](TransferRig& rig) { return WholeRate(rig, Direction::kLoad, (rig.*pairs)()); });
    add("layerwise" + path, RatioAtLeast(runs ? 0.92 : 0.88),
        [=](TransferRig& rig) { return LayerwiseRate(rig, (rig.*pairs)()); });
  }
  if (spec.page_size != 16) return;
  add("duplex/" + spec.shape, RatioAtLeast(0.95), Duplex);
  add("submit/" + spec.shape, RatioAtMost(0.10), Submit);
  if (spec.shape == "8b") add("latency/8b", RatioAtMost(1.3), Latency);
}

void AddSglang(Suite& suite, const RigSpec& spec) {
  for (Direction direction : {Direction::kBackup, Direction::kLoad}) {
    const std::string name =
        absl::StrCat("sglang/", HostLayoutName(spec.layout),
                     direction == Direction::kLoad ? "/load/" : "/backup/", spec.shape);
    AddRigCase(suite, name, RatioAtLeast(name == "sglang/page_first/load/70b" ? 0.6 : 0.85), spec,
               [=](TransferRig& rig) { return SglangRate(rig, direction); });
  }
}

// The rates count unpacked bytes.
void AddPacked(Suite& suite) {
  const auto backup = [](TransferRig& rig) {
    return WholeRate(rig, Direction::kBackup, rig.runs());
  };
  const auto load = [](TransferRig& rig) { return WholeRate(rig, Direction::kLoad, rig.runs()); };
  for (const std::string shape : kShapes) {
    const RigSpec spec = PackedSpec(shape);
    AddRigCase(suite, "packed/backup/" + shape, RatioAtLeast(1.2), spec, backup);
    AddRigCase(suite, "packed/load/" + shape, RatioAtLeast(1.2), spec, load);
    AddRigCase(suite, "packed/layerwise/" + shape, RatioAtLeast(1.15), spec,
               [](TransferRig& rig) { return LayerwiseRate(rig, rig.runs()); });
  }
  const RigSpec noise = PackedSpec("8b", Contents::kRandomBits);
  AddRigCase(suite, "packed/noise/backup", RatioAtLeast(0.7), noise, backup);
  AddRigCase(suite, "packed/noise/load", RatioAtLeast(0.7), noise, load);
}

const bool transfer_registered = Register([](Suite& suite) {
  suite.Add("pin", RatioAtMost(0.15), Needs::kGpu, Pin);
  for (const char* shape : kShapes) {
    for (int page_size : {1, 16, 64}) AddShape(suite, {shape, page_size});
  }
  for (HostLayout layout :
       {HostLayout::kLayerFirst, HostLayout::kPageFirst, HostLayout::kPageFirstDirect}) {
    for (const char* shape : kShapes) AddSglang(suite, {.shape = shape, .layout = layout});
  }
  AddPacked(suite);
  AddRigCase(suite, "submit/16GiB", RatioAtMost(0.10),
             {.transfer_bytes = 16 * kGiB, .host_bytes = 32 * kGiB}, Submit);
  suite.Add("cpu/backup/8b", RatioAtLeast(0.9), Needs::kNothing,
            [](Context& context) { return CpuRate(context, Direction::kBackup); });
  suite.Add("cpu/load/8b", RatioAtLeast(0.9), Needs::kNothing,
            [](Context& context) { return CpuRate(context, Direction::kLoad); });
});

}  // namespace
}  // namespace kvtier::bench
