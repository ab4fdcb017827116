#include "runtime/cuda/cuda_backend.h"

#include <nvtx3/nvToolsExt.h>
#include <nvtx3/nvToolsExtCudaRt.h>

#include <array>
#include <atomic>
#include <fstream>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "core/access.h"
#include "core/mutex.h"
#include "core/status.h"
#include "runtime/cuda/cache_kernels.h"
#include "runtime/cuda/cuda_context.h"
#include "runtime/cuda/move_kernel.h"
#include "runtime/cuda/packed_move_kernel.h"

#define KVTIER_CUDA_CALL(function, ...) CudaStatus(function(__VA_ARGS__), #function)

namespace kvtier::internal {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(CUcontext context, DeviceInfo info) : context_(context), info_(std::move(info)) {}

  CUcontext context() const { return context_; }
  void Recycle(cudaEvent_t event, Timing timing) {
    const MutexLock lock(mutex_);
    SpareEvents(timing).push_back(event);
  }

  const DeviceInfo& info() const override { return info_; }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(MemoryKind kind, int64_t bytes) override {
    CudaScope scope(context_);
    void* memory = nullptr;
    const bool pinned = kind == MemoryKind::kPinned;
    const absl::Status status = pinned
                                    ? KVTIER_CUDA_CALL(cudaHostAlloc, &memory, bytes,
                                                       cudaHostAllocPortable | cudaHostAllocMapped)
                                    : KVTIER_CUDA_CALL(cudaMalloc, &memory, bytes);
    if (!status.ok()) {
      return absl::Status(status.code(), absl::StrCat("cannot allocate ", bytes, " bytes for ",
                                                      info_.name, ": ", status.message()));
    }
    return std::shared_ptr<std::byte>(static_cast<std::byte*>(memory), [this, pinned](void* begin) {
      Synchronize().IgnoreError();
      CudaScope scope(context_);
      CudaStatus(pinned ? cudaFreeHost(begin) : cudaFree(begin), "free").IgnoreError();
    });
  }

  absl::Status Zero(AddressRange range, Stream stream) override {
    CudaScope scope(context_);
    return KVTIER_CUDA_CALL(cudaMemsetAsync, range.begin, 0, range.end - range.begin,
                            Native(stream));
  }

  absl::Status Register(AddressRange range) override {
    CudaScope scope(context_);
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaHostRegister, range.begin, range.end - range.begin,
                                            cudaHostRegisterPortable | cudaHostRegisterMapped));
    if (KernelsReach(range.begin)) return absl::OkStatus();
    Unregister(range);
    return absl::UnimplementedError(
        absl::StrCat(info_.name, " cannot use registered host memory at its host address"));
  }

  void Unregister(AddressRange range) override {
    Synchronize().IgnoreError();
    CudaScope scope(context_);
    KVTIER_CUDA_CALL(cudaHostUnregister, range.begin).IgnoreError();
  }

  std::optional<AddressRange> FindRegistration(const std::byte* address) override {
    CudaScope scope(context_);
    if (Attributes(address).type != cudaMemoryTypeHost) return std::nullopt;
    return FindCudaRange(address);
  }

  bool IsOneAllocation(AddressRange range) override {
    CudaScope scope(context_);
    const std::optional<AddressRange> allocation = FindCudaRange(range.begin);
    const std::optional<AddressRange> mapping = FindCudaMapping(range.begin);
    return allocation && range.end <= allocation->end && (!mapping || range.end <= mapping->end);
  }

  bool KernelsReach(const void* address) override {
    CudaScope scope(context_);
    const cudaPointerAttributes attributes = Attributes(address);
    if (attributes.type == cudaMemoryTypeDevice) return attributes.device == info_.cuda_ordinal;
    return attributes.type != cudaMemoryTypeUnregistered && attributes.devicePointer == address;
  }

  absl::StatusOr<OwnedStream> CreateStream(StreamPriority priority, const char* name) override {
    CudaScope scope(context_);
    int normal = 0;
    int high = 0;
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaDeviceGetStreamPriorityRange, &normal, &high));
    cudaStream_t stream = nullptr;
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaStreamCreateWithPriority, &stream,
                                            cudaStreamNonBlocking,
                                            priority == StreamPriority::kHigh ? high : normal));
    nvtxNameCudaStreamA(stream, name);
    return Access::Make<OwnedStream>(Stream(stream),
                                     std::shared_ptr<void>(stream, [this](cudaStream_t owned) {
                                       CudaScope scope(context_);
                                       KVTIER_CUDA_CALL(cudaStreamDestroy, owned).IgnoreError();
                                     }));
  }

  absl::Status CheckNotCapturing(Stream stream) override {
    CudaScope scope(context_);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaStreamIsCapturing, Native(stream), &capture));
    if (capture == cudaStreamCaptureStatusNone) return absl::OkStatus();
    return absl::FailedPreconditionError(
        "the stream is being captured in a graph; make this call before the graph's replay");
  }

  absl::StatusOr<EventPtr> Record(Stream stream, Timing timing) override;
  absl::Status Wait(Stream stream, const EventPtr& event) override;

  absl::Status Copy(const StridedCopy& copy, Stream stream) override {
    CudaScope scope(context_);
    if (copy.rows == 1) {
      return KVTIER_CUDA_CALL(cudaMemcpyAsync, copy.destination, copy.source, copy.width,
                              cudaMemcpyDefault, Native(stream));
    }
    return KVTIER_CUDA_CALL(cudaMemcpy2DAsync, copy.destination, copy.destination_pitch,
                            copy.source, copy.source_pitch, copy.width, copy.rows,
                            cudaMemcpyDefault, Native(stream));
  }

  absl::Status Move(const MoveArgs& args, Stream stream) override {
    CudaScope scope(context_);
    if (args.packed) return KVTIER_CUDA_CALL(LaunchPackedMove, args, Native(stream));
    return KVTIER_CUDA_CALL(LaunchMove, args, Native(stream));
  }

  absl::Status MoveSlots(const SlotArgs& args, Stream stream) override {
    CudaScope scope(context_);
    return KVTIER_CUDA_CALL(LaunchSlotKernel, args, overlap_slot_kernels_, Native(stream));
  }

  absl::Status LookUpSlots(const SlotLookupArgs& args, Stream stream) override {
    CudaScope scope(context_);
    return KVTIER_CUDA_CALL(LaunchSlotLookup, args, Native(stream));
  }

  absl::Status CopyPages(const PageCopyArgs& args, Stream stream) override {
    CudaScope scope(context_);
    return KVTIER_CUDA_CALL(LaunchPageCopy, args, Native(stream));
  }

  absl::Status Enqueue(Stream stream, std::function<void()> work) override {
    using Work = std::function<void()>;
    CudaScope scope(context_);
    auto* owned = new Work(std::move(work));
    const cudaHostFn_t run = [](void* data) {
      (*std::unique_ptr<Work>(static_cast<Work*>(data)))();
    };
    absl::Status status = KVTIER_CUDA_CALL(cudaLaunchHostFunc, Native(stream), run, owned);
    if (!status.ok()) delete owned;
    return status;
  }

  absl::Status Synchronize(Stream stream) override {
    CudaScope scope(context_);
    return KVTIER_CUDA_CALL(cudaStreamSynchronize, Native(stream));
  }

  absl::Status Synchronize() override {
    CudaScope scope(context_);
    return CudaStatus(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  }

  uint64_t BeginRange(const char* name) override { return nvtxRangeStartA(name); }
  void EndRange(uint64_t range) override { nvtxRangeEnd(range); }

 private:
  static cudaPointerAttributes Attributes(const void* address) {
    cudaPointerAttributes attributes = {};
    if (!KVTIER_CUDA_CALL(cudaPointerGetAttributes, &attributes, address).ok()) return {};
    return attributes;
  }

  std::vector<cudaEvent_t>& SpareEvents(Timing timing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return spare_events_[static_cast<int>(timing)];
  }

  absl::StatusOr<cudaEvent_t> TakeEvent(Timing timing) {
    cudaEvent_t event = nullptr;
    if (const MutexLock lock(mutex_); !SpareEvents(timing).empty()) {
      event = SpareEvents(timing).back();
      SpareEvents(timing).pop_back();
      return event;
    }
    KVTIER_RETURN_IF_ERROR(
        KVTIER_CUDA_CALL(cudaEventCreateWithFlags, &event,
                         timing == Timing::kTimed ? cudaEventDefault : cudaEventDisableTiming));
    return event;
  }

  CUcontext const context_;
  const DeviceInfo info_;
  const bool overlap_slot_kernels_ = CanOverlapSlotKernels();
  Mutex mutex_;
  // A wait that is already queued keeps the recording that it saw, so an event can be recorded
  // again as soon as nobody holds it.
  std::array<std::vector<cudaEvent_t>, 2> spare_events_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> next_sequence_ = 0;
};

class CudaEvent final : public EventState {
 public:
  CudaEvent(CudaBackend& backend, cudaEvent_t event, Timing timing, uint64_t stream_id,
            uint64_t sequence)
      : backend_(backend),
        event_(event),
        timing_(timing),
        stream_id_(stream_id),
        sequence_(sequence) {}
  ~CudaEvent() override { backend_.Recycle(event_, timing_); }

  cudaEvent_t native() const { return event_; }

  Backend& backend() const override { return backend_; }
  uint64_t stream_id() const override { return stream_id_; }
  uint64_t sequence() const override { return sequence_; }

  absl::StatusOr<bool> Reached() override {
    CudaScope scope(backend_.context());
    const cudaError_t error = cudaEventQuery(event_);
    if (error == cudaErrorNotReady) return false;
    KVTIER_RETURN_IF_ERROR(CudaStatus(error, "cudaEventQuery"));
    return true;
  }

  absl::Status Synchronize() override {
    CudaScope scope(backend_.context());
    return KVTIER_CUDA_CALL(cudaEventSynchronize, event_);
  }

  absl::StatusOr<absl::Duration> Since(const EventState& earlier) const override {
    CudaScope scope(backend_.context());
    float milliseconds = 0;
    KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaEventElapsedTime, &milliseconds,
                                            static_cast<const CudaEvent&>(earlier).event_, event_));
    return absl::Milliseconds(static_cast<double>(milliseconds));
  }

 private:
  CudaBackend& backend_;
  cudaEvent_t const event_;
  const Timing timing_;
  const uint64_t stream_id_;
  const uint64_t sequence_;
};

absl::StatusOr<EventPtr> CudaBackend::Record(Stream stream, Timing timing) {
  CudaScope scope(context_);
  unsigned long long stream_id = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaStreamGetId, Native(stream), &stream_id));
  KVTIER_ASSIGN_OR_RETURN(cudaEvent_t native, TakeEvent(timing));
  // Numbered before it is recorded: a higher number then covers all that was queued before this
  // call.
  EventPtr event = std::make_shared<CudaEvent>(*this, native, timing, stream_id, next_sequence_++);
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaEventRecord, native, Native(stream)));
  return event;
}

absl::Status CudaBackend::Wait(Stream stream, const EventPtr& event) {
  CudaScope scope(context_);
  return KVTIER_CUDA_CALL(cudaStreamWaitEvent, Native(stream),
                          static_cast<const CudaEvent&>(*event).native(), 0);
}

int NumaNodeOf(const cudaDeviceProp& properties) {
  int node = -1;
  std::ifstream file(absl::StrFormat("/sys/bus/pci/devices/%04x:%02x:%02x.0/numa_node",
                                     properties.pciDomainID, properties.pciBusID,
                                     properties.pciDeviceID));
  return file >> node ? node : -1;
}

absl::StatusOr<int> CountDevices() {
  int count = 0;
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaGetDeviceCount, &count));
  return count;
}

}  // namespace

int CudaDeviceCount() { return CountDevices().value_or(0); }

CudaInstallation InspectCuda() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  const absl::Status status = CudaStatus(error, "cudaGetDeviceCount");
  CudaInstallation cuda = {.build_version = CUDART_VERSION};
  if (error != cudaErrorNoDevice) cuda.error = std::string(status.message());
  // The toolkit's stub is no driver.
  if (error != cudaErrorStubLibrary) {
    KVTIER_CUDA_CALL(cudaDriverGetVersion, &cuda.driver_version).IgnoreError();
  }
  return cuda;
}

absl::StatusOr<std::shared_ptr<Backend>> OpenCuda(int ordinal) {
  const absl::StatusOr<int> count = CountDevices();
  if (!count.ok() || ordinal >= *count) {
    std::string why = count.ok() ? absl::StrCat("this machine has ", *count)
                                 : ExplainUnusedGpu(InspectCuda(), HasGpuDeviceFile());
    if (why.empty()) why = count.status().ToString();
    return absl::NotFoundError(absl::StrCat("no device cuda:", ordinal, ": ", why));
  }
  static Mutex mutex;
  static auto* backends = new std::map<int, std::shared_ptr<Backend>>;
  const MutexLock lock(mutex);
  std::shared_ptr<Backend>& backend = (*backends)[ordinal];
  if (backend) return backend;

  KVTIER_ASSIGN_OR_RETURN(CUcontext context, RetainContext(ordinal));
  CudaScope scope(context);
  cudaDeviceProp properties = {};
  KVTIER_RETURN_IF_ERROR(KVTIER_CUDA_CALL(cudaGetDeviceProperties, &properties, ordinal));
  for (const auto load : {LoadMoveKernels, LoadPackedMoveKernels, LoadSlotKernels,
                          LoadSlotLookupKernel, LoadPageCopyKernel}) {
    KVTIER_RETURN_IF_ERROR(CudaStatus(load(), "loading the kernels"));
  }
  backend = std::make_shared<CudaBackend>(
      context, DeviceInfo{absl::StrCat("cuda:", ordinal), properties.name, ordinal,
                          NumaNodeOf(properties), /*has_copy_engine=*/true});
  return backend;
}

}  // namespace kvtier::internal
