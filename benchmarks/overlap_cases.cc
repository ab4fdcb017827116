// Transfers beside a model's own work: cuBLAS products of an 8B model's size, and small copies.

#include <cublas_v2.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <memory>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dense_copy.h"
#include "transfer_rig.h"

namespace kvtier::bench {
namespace {

class Model {
 public:
  static constexpr int kInner = 4096;
  static constexpr int kMaxInner = 8 * kInner;

  explicit Model(const Device& device) : stream_(Must(device.CreateStream())) {
    Require(cudaSetDevice(device.cuda_ordinal()) == cudaSuccess, "cudaSetDevice failed");
    // Random bf16 values near 0.01, since products of zeros run faster than real ones.
    std::vector<uint16_t> values(int64_t{kOuter} * kInner);
    const int64_t bytes = std::ssize(values) * 2;
    FillRandom(values.data(), bytes, 1);
    for (uint16_t& value : values) value = (value & 0x81FF) | 0x3C00;
    memory_ = Must(device.Allocate((kMatrices + 4) * bytes));
    Must(device.Copy(memory_.data(), values.data(), bytes, stream_));
    for (int64_t at = bytes; at < memory_.size(); at += bytes) {
      Must(device.Copy(memory_.data() + at, memory_.data(), bytes, stream_));
    }
    Must(device.Synchronize());
    Require(cublasCreate(&blas_) == CUBLAS_STATUS_SUCCESS, "cublasCreate failed");
  }
  ~Model() { cublasDestroy(blas_); }
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  Stream stream() const { return stream_; }

  // Takes the weights in turn, so that they never come from L2.
  void Multiply(Stream stream, int tokens, int inner = kInner) {
    constexpr int64_t kElements = int64_t{kOuter} * kInner;
    const float one = 1;
    const float zero = 0;
    uint16_t* all = memory_.as<uint16_t>();
    const int matrix = next_matrix_++ % (kMatrices + 1 - (inner + kInner - 1) / kInner);
    cublasSetStream(blas_, static_cast<cudaStream_t>(stream.native()));
    Require(cublasGemmEx(blas_, CUBLAS_OP_T, CUBLAS_OP_N, kOuter, tokens, inner, &one,
                         all + matrix * kElements, CUDA_R_16BF, inner, all + kMatrices * kElements,
                         CUDA_R_16BF, inner, &zero, all + (kMatrices + 3) * kElements, CUDA_R_16BF,
                         kOuter, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) == CUBLAS_STATUS_SUCCESS,
            "cublasGemmEx failed");
  }

  std::shared_ptr<CUgraphExec_st> Capture(int products, int tokens) {
    auto* native = static_cast<cudaStream_t>(stream().native());
    Multiply(stream_, tokens);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replayable = nullptr;
    cudaStreamBeginCapture(native, cudaStreamCaptureModeGlobal);
    for (int i = 0; i < products; ++i) Multiply(stream_, tokens);
    Require(cudaStreamEndCapture(native, &graph) == cudaSuccess &&
                cudaGraphInstantiate(&replayable, graph, 0) == cudaSuccess,
            "the graph's capture failed");
    cudaGraphDestroy(graph);
    return {replayable, cudaGraphExecDestroy};
  }

 private:
  static constexpr int kOuter = 14336;
  static constexpr int kMatrices = 8;

  OwnedStream stream_;
  Buffer memory_;  // the weights, three matrices' room for the input, and one for the output
  cublasHandle_t blas_ = nullptr;
  int next_matrix_ = 0;
};

// Runs `work` while another thread keeps two of `transfer` queued. Returns the transfers a second.
double WithLinkBusy(const std::function<Event()>& transfer, const std::function<void()>& work) {
  std::atomic<bool> stop = false;
  Event running = transfer();
  std::future<double> rate = std::async(std::launch::async, [&] {
    const Event first = running;
    for (int ended = 0;; ++ended) {
      const Event next = transfer();
      Must(running.Await());
      if (stop && ended > 0) {
        Must(next.Await());
        return ended / absl::ToDoubleSeconds(Must(running.Since(first)));
      }
      running = next;
    }
  });
  {
    const std::shared_ptr<void> stopper(nullptr, [&](void*) { stop = true; });
    work();
  }
  return rate.get();
}

Result Pipeline(TransferRig& rig) {
  constexpr int kTokens = 4096;
  Model model(rig.device());
  const auto plain = [&] { return rig.PlainCopySeconds(Direction::kLoad, kGiB); };
  // The products' inner dimension is tuned until they take as long in all as the plain copy.
  int inner = Model::kInner;
  const auto compute = [&] { model.Multiply(rig.stream(), kTokens, inner); };
  double compute_share = 0;
  for (int round = 0; round < 8 && std::abs(compute_share - 1) > 0.02; ++round) {
    if (round > 0)
      inner = std::clamp<int>(std::lround(inner / compute_share / 64) * 64, 64, Model::kMaxInner);
    const auto [alone, copy] = Compare(
        [&] {
          return DeviceSeconds(rig.device(), rig.stream(), [&] {
            for (int i = 0; i < rig.layers(); ++i) compute();
          });
        },
        plain, {1, 3});
    compute_share = alone / copy;
  }
  std::pair<double, double> seconds;
  rig.Checked(Direction::kLoad, rig.runs(), [&] {
    seconds = Compare(
        [&] {
          return Seconds([&] {
            rig.LoadLayerwise(rig.runs(), compute);
            Must(rig.device().Synchronize(rig.stream()));
          });
        },
        plain);
  });
  return {seconds.first * 1e3, seconds.second * 1e3, "ms",
          absl::StrFormat("GEMMs alone %.2f", compute_share), compute_share >= 0.97};
}

// The model's work in one replay of a graph.
struct Pass {
  const char* name;
  int tokens;
  int products;
};
constexpr Pass kPasses[] = {{"decode", 32, 320}, {"prefill", 4096, 24}};

// `load` queues a load of the rig's runs. Loads that yield the link would disturb nothing, so the
// result counts only if they keep 0.8 of the plain copies' rate.
Result Interference(TransferRig& rig, const Pass& pass, const std::function<Event()>& load) {
  Model model(rig.device());
  const auto graph = model.Capture(pass.products, pass.tokens);
  std::vector<double> our_rates;
  std::vector<double> plain_rates;
  const auto beside = [&](std::vector<double>& rates, int64_t bytes,
                          const std::function<Event()>& transfer) {
    double seconds = 0;
    rates.push_back(bytes * WithLinkBusy(transfer, [&] {
                      seconds = DeviceSeconds(rig.device(), model.stream(), [&] {
                        for (int i = 0; i < 8; ++i) {
                          Require(cudaGraphLaunch(graph.get(), static_cast<cudaStream_t>(
                                                                   model.stream().native())) ==
                                      cudaSuccess,
                                  "cudaGraphLaunch failed");
                        }
                      });
                    }));
    return seconds / 8;
  };
  std::pair<double, double> seconds;
  const LaneStats before = rig.engine().stats().load;
  rig.Checked(Direction::kLoad, rig.runs(), [&] {
    seconds = Compare([&] { return beside(our_rates, rig.BytesOf(rig.runs()), load); },
                      [&] {
                        return beside(plain_rates, kGiB, [&] {
                          rig.PlainCopy(Direction::kLoad, kGiB, rig.stream());
                          return Must(rig.device().Record(rig.stream()));
                        });
                      },
                      {1, 5});
  });
  const double kept = Median(our_rates) / Median(plain_rates);
  return {
      seconds.first * 1e3, seconds.second * 1e3, "ms",
      absl::StrFormat("loads keep %.2f; %s", kept, PathsBetween(before, rig.engine().stats().load)),
      kept >= 0.8};
}

Result LayerwiseInterference(TransferRig& rig, const Pass& pass) {
  return Interference(rig, pass, [&] { return Event(rig.LoadLayerwise(rig.runs())); });
}

// As the plugin calls: four small kernels that check the device's slots, which are in device
// memory, then one load of token slots, and for each layer a wait and an event.
Result SglangInterference(TransferRig& rig, const Pass& pass) {
  const std::vector<int64_t> host_slots = SlotsOf(rig.runs().host, rig.page_size());
  const std::vector<int64_t> device_slots = SlotsOf(rig.runs().device, rig.page_size());
  const int64_t count = std::ssize(device_slots);
  const Buffer list = Must(rig.device().Allocate(2 * count * 8));
  Must(rig.device().Copy(list.data(), device_slots.data(), count * 8, rig.stream()));
  constexpr int kRowBytes = 16 * 8;
  const DenseCopy check = {.sources = {list.data()},
                           .destinations = {list.data() + count * 8},
                           .row_bytes = {kRowBytes},
                           .source_stride = kRowBytes,
                           .rows = static_cast<int>(count * 8 / kRowBytes)};
  return Interference(rig, pass, [&] {
    // This also runs on a thread of its own.
    Require(cudaSetDevice(rig.device().cuda_ordinal()) == cudaSuccess, "cudaSetDevice failed");
    for (int i = 0; i < 4; ++i) {
      Require(Launch(check, false, static_cast<cudaStream_t>(rig.stream().native())) == cudaSuccess,
              "a kernel's launch failed");
    }
    const Transfer load =
        Must(rig.engine().Load(host_slots, IndexList::OnDevice(list.as<int64_t>(), count),
                               rig.stream(), IndexUnit::kSlots));
    for (int layer = 0; layer < rig.layers(); ++layer) {
      Must(load.WaitLayer(layer, rig.stream()));
      Must(rig.device().Record(rig.stream()));
    }
    return Event(load);
  });
}

Result SmallCopyWait(TransferRig& rig, Direction direction) {
  constexpr int64_t kBytes = 64 * kKiB;
  const OwnedStream model = Must(rig.device().CreateStream());
  const PagePairs& pairs = rig.runs();
  const auto transfer = [&] {
    return Event(direction == Direction::kLoad
                     ? rig.LoadLayerwise(pairs)
                     : Must(rig.engine().Backup(pairs.device, pairs.host, rig.stream())));
  };
  std::vector<double> waits;
  rig.Checked(direction, pairs, [&] {
    WithLinkBusy(transfer, [&] {
      for (int i = 0; i < 1000; ++i) {
        // An uneven pause, so that the copies meet every phase of the transfer's bursts.
        std::this_thread::sleep_for(std::chrono::microseconds(i * 37 % 400));
        waits.push_back(1e6 * Seconds([&] {
                          rig.PlainCopy(direction, kBytes, model);
                          Must(rig.device().Synchronize(model));
                        }));
      }
    });
  });
  return {Percentile(waits, 0.99), 0, "us", absl::StrFormat("median %.0f", Median(waits))};
}

void AddInterference(Suite& suite, const std::string& prefix, const std::string& suffix,
                     const RigSpec& spec, Result (*run)(TransferRig&, const Pass&)) {
  for (const Pass& pass : kPasses) {
    AddRigCase(suite, absl::StrCat("interference/", prefix, pass.name, suffix), RatioAtMost(1.05),
               spec, [=](TransferRig& rig) { return run(rig, pass); });
  }
}

const bool overlap_registered = Register([](Suite& suite) {
  // The released names of `interference/staged/PASS/8b`.
  AddInterference(suite, "", "", {}, LayerwiseInterference);
  AddRigCase(suite, "upload_wait", ValueAtMost(400), {},
             [](TransferRig& rig) { return SmallCopyWait(rig, Direction::kLoad); });
  AddRigCase(suite, "download_wait", ValueAtMost(400), {},
             [](TransferRig& rig) { return SmallCopyWait(rig, Direction::kBackup); });
  for (const std::string shape : kShapes) {
    AddRigCase(suite, "pipeline/" + shape, RatioAtMost(1.15), {shape}, Pipeline);
    AddRigCase(suite, "packed/pipeline/" + shape, RatioAtMost(1.1), PackedSpec(shape), Pipeline);
    const std::string suffix = "/" + shape;
    AddInterference(suite, "staged/", suffix, {shape}, LayerwiseInterference);
    AddInterference(suite, "packed/", suffix, PackedSpec(shape), LayerwiseInterference);
    AddInterference(suite, "sglang/", suffix, {.shape = shape, .layout = HostLayout::kPageFirst},
                    SglangInterference);
    AddInterference(suite, "sglang_layer_first/", suffix,
                    {.shape = shape, .layout = HostLayout::kLayerFirst}, SglangInterference);
  }
});

}  // namespace
}  // namespace kvtier::bench
