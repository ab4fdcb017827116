#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "core/mutex.h"
#include "runtime/backend.h"
#include "runtime/cpu/scheduler.h"

namespace kvtier::internal {

// The CPU as a device. It enforces CUDA's rules on registrations and pitches, so that tests with no
// GPU catch a copy that a GPU would refuse. Create it with std::make_shared.
class CpuBackend final : public Backend {
 public:
  // The device that Device::Open("cpu") gives.
  static std::shared_ptr<Backend> Shared();

  // See Scheduler for what a seed does.
  explicit CpuBackend(std::optional<uint64_t> seed = std::nullopt) : scheduler_(seed) {}

  Scheduler& scheduler() { return scheduler_; }

  const DeviceInfo& info() const override { return info_; }
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(MemoryKind kind, int64_t bytes) override;
  absl::Status Register(AddressRange range) override;
  void Unregister(AddressRange range) override;
  std::optional<AddressRange> FindRegistration(const std::byte* address) override;
  bool IsOneAllocation(AddressRange) override { return true; }
  bool KernelsReach(const void*) override { return true; }
  absl::StatusOr<OwnedStream> CreateStream(StreamPriority priority, const char* name) override;
  absl::Status CheckNotCapturing(Stream) override { return absl::OkStatus(); }
  absl::StatusOr<EventPtr> Record(Stream stream, Timing timing) override;
  absl::Status Wait(Stream stream, const EventPtr& event) override;
  absl::Status Copy(const StridedCopy& copy, Stream stream) override;
  absl::Status Zero(AddressRange range, Stream stream) override;
  absl::Status Move(const MoveArgs& args, Stream stream) override;
  absl::Status MoveSlots(const SlotArgs& args, Stream stream) override;
  absl::Status LookUpSlots(const SlotLookupArgs& args, Stream stream) override;
  absl::Status CopyPages(const PageCopyArgs& args, Stream stream) override;
  absl::Status Enqueue(Stream stream, std::function<void()> work) override;
  absl::Status Synchronize(Stream stream) override;
  absl::Status Synchronize() override { return scheduler_.SynchronizeAll(); }
  uint64_t BeginRange(const char*) override { return 0; }
  void EndRange(uint64_t) override {}

 private:
  std::shared_ptr<CpuBackend> self() {
    return std::static_pointer_cast<CpuBackend>(shared_from_this());
  }
  absl::Status CheckCopySide(const std::byte* first, int64_t pitch, const StridedCopy& copy);

  const DeviceInfo info_{.name = "cpu", .description = "CPU"};
  Mutex mutex_;
  std::map<const std::byte*, AddressRange> registrations_ ABSL_GUARDED_BY(mutex_);  // by their end
  Scheduler scheduler_;
};

}  // namespace kvtier::internal
