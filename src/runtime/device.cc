#include "kvtier/device.h"

#include <algorithm>
#include <cassert>
#include <chrono>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "core/access.h"
#include "core/log.h"
#include "core/status.h"
#include "runtime/backend.h"
#include "runtime/cpu/cpu_backend.h"
#include "runtime/cuda/cuda_backend.h"

namespace kvtier {
namespace {

using internal::Access;
using internal::InvalidArgument;

absl::StatusOr<Buffer> AllocateBuffer(internal::Backend& backend, internal::MemoryKind kind,
                                      int64_t bytes) {
  KVTIER_RETURN_IF_ERROR(internal::CheckRange("bytes", bytes, 1, internal::kMaxAllocationBytes));
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, backend.Allocate(kind, bytes));
  return Access::Make<Buffer>(std::move(memory), bytes);
}

void WarnOfUnusedGpu() {
  const std::string why =
      internal::ExplainUnusedGpu(internal::InspectCuda(), internal::HasGpuDeviceFile());
  if (why.empty()) return;
  internal::Log(LogLevel::kError,
                absl::StrCat("device \"auto\" is using the CPU, not a GPU: ", why,
                             ". Run `kvtier doctor`, or ask for \"cpu\" if that is meant."));
}

}  // namespace

absl::Status internal::EventState::Await(absl::Duration timeout) {
  if (timeout == absl::InfiniteDuration()) return Synchronize();
  constexpr absl::Duration kPollInterval = absl::Microseconds(50);
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    KVTIER_ASSIGN_OR_RETURN(const bool reached, Reached());
    if (reached) return absl::OkStatus();
    const absl::Duration left =
        timeout - absl::FromChrono(std::chrono::steady_clock::now() - start);
    if (left <= absl::ZeroDuration()) {
      return absl::DeadlineExceededError(
          absl::StrCat("still running after ", absl::FormatDuration(timeout)));
    }
    std::this_thread::sleep_for(absl::ToChronoNanoseconds(std::min(left, kPollInterval)));
  }
}

bool internal::EventState::Follows(const Fence& other) const {
  const auto* event = dynamic_cast<const EventState*>(&other);
  return event != nullptr && event->stream_id() == stream_id() && event->sequence() <= sequence();
}

absl::Status internal::WaitInStream(Stream stream, const FencePtr& event) {
  assert(dynamic_cast<EventState*>(event.get()) != nullptr);
  const EventPtr state = std::static_pointer_cast<EventState>(event);
  return state->backend().Wait(stream, state);
}

absl::Status internal::WaitInStream(Stream stream, const FenceSet& events) {
  for (const FencePtr& event : events) KVTIER_RETURN_IF_ERROR(WaitInStream(stream, event));
  return absl::OkStatus();
}

absl::Status internal::WaitOutsideCapture(Stream stream, const EventPtr& event) {
  if (!event) return absl::OkStatus();
  KVTIER_RETURN_IF_ERROR(event->backend().CheckNotCapturing(stream));
  return event->backend().Wait(stream, event);
}

absl::Status Event::Wait(Stream stream) const {
  return internal::WaitOutsideCapture(stream, impl_);
}

absl::Status Event::Await(absl::Duration timeout) const {
  return impl_ ? impl_->Await(timeout) : absl::OkStatus();
}

absl::StatusOr<absl::Duration> Event::Since(const Event& earlier) const {
  if (!impl_ || !earlier.impl_) return InvalidArgument("an empty Event has no time");
  if (impl_->backend().info().name != earlier.impl_->backend().info().name) {
    return InvalidArgument("the events are of ", impl_->backend().info().name, " and ",
                           earlier.impl_->backend().info().name, "; they must be of one device");
  }
  for (const internal::EventPtr& event : {impl_, earlier.impl_}) {
    KVTIER_ASSIGN_OR_RETURN(const bool reached, event->Reached());
    if (!reached) return absl::FailedPreconditionError("an event has not been reached yet");
  }
  return impl_->Since(*earlier.impl_);
}

absl::StatusOr<Device> Device::Open(const std::string& name) {
  if (name == "cpu") return Device(internal::CpuBackend::Shared());
  if (name == "auto" && internal::CudaDeviceCount() == 0) {
    static std::once_flag warned;
    std::call_once(warned, WarnOfUnusedGpu);
    return Device(internal::CpuBackend::Shared());
  }
  int ordinal = 0;
  if (absl::string_view rest = name;
      name != "auto" && name != "cuda" &&
      !(absl::ConsumePrefix(&rest, "cuda:") && absl::SimpleAtoi(rest, &ordinal) && ordinal >= 0)) {
    return InvalidArgument("the device is \"", name, "\"; it must be auto, cpu, cuda or cuda:N");
  }
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<internal::Backend> backend, internal::OpenCuda(ordinal));
  return Device(std::move(backend));
}

std::vector<std::string> Device::List() {
  std::vector<std::string> names = {"cpu"};
  for (int i = 0; i < internal::CudaDeviceCount(); ++i) names.push_back(absl::StrCat("cuda:", i));
  return names;
}

const std::string& Device::name() const { return impl_->info().name; }
const std::string& Device::description() const { return impl_->info().description; }
int Device::cuda_ordinal() const { return impl_->info().cuda_ordinal; }

absl::StatusOr<OwnedStream> Device::CreateStream() const {
  return impl_->CreateStream(internal::StreamPriority::kNormal, "kvtier stream");
}

absl::StatusOr<Buffer> Device::Allocate(int64_t bytes) const {
  return AllocateBuffer(*impl_, internal::MemoryKind::kDevice, bytes);
}

absl::StatusOr<Buffer> Device::AllocatePinned(int64_t bytes) const {
  return AllocateBuffer(*impl_, internal::MemoryKind::kPinned, bytes);
}

absl::Status Device::Copy(void* destination, const void* source, int64_t bytes,
                          Stream stream) const {
  KVTIER_RETURN_IF_ERROR(internal::CheckRange("bytes", bytes, 0, internal::kMaxAllocationBytes));
  if (bytes == 0) return absl::OkStatus();
  if (destination == nullptr) return InvalidArgument("destination is null");
  if (source == nullptr) return InvalidArgument("source is null");
  return impl_->Copy(
      {static_cast<std::byte*>(destination), static_cast<const std::byte*>(source), bytes}, stream);
}

absl::Status Device::Enqueue(Stream stream, std::function<void()> work) const {
  if (!work) return InvalidArgument("work is empty");
  KVTIER_RETURN_IF_ERROR(impl_->CheckNotCapturing(stream));
  return impl_->Enqueue(stream, std::move(work));
}

absl::StatusOr<Event> Device::Record(Stream stream) const {
  KVTIER_RETURN_IF_ERROR(impl_->CheckNotCapturing(stream));
  KVTIER_ASSIGN_OR_RETURN(internal::EventPtr event,
                          impl_->Record(stream, internal::Timing::kTimed));
  return Access::Make<Event>(std::move(event));
}

absl::Status Device::Synchronize(Stream stream) const { return impl_->Synchronize(stream); }
absl::Status Device::Synchronize() const { return impl_->Synchronize(); }

}  // namespace kvtier
