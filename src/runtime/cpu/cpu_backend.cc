#include "runtime/cpu/cpu_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/access.h"
#include "core/host_memory.h"
#include "core/status.h"
#include "runtime/cpu/cpu_cache_kernels.h"
#include "runtime/cpu/cpu_move.h"
#include "runtime/cpu/cpu_packed_move.h"

namespace kvtier::internal {
namespace {

class CpuEvent final : public EventState {
 public:
  CpuEvent(std::shared_ptr<CpuBackend> backend, Scheduler::MarkPtr mark)
      : backend_(std::move(backend)), mark_(std::move(mark)) {}

  const Scheduler::MarkPtr& mark() const { return mark_; }

  Backend& backend() const override { return *backend_; }
  uint64_t stream_id() const override { return mark_->stream_id; }
  uint64_t sequence() const override { return mark_->sequence; }
  absl::StatusOr<bool> Reached() override { return backend_->scheduler().Reached(*mark_); }
  absl::Status Synchronize() override { return backend_->scheduler().Synchronize(*mark_); }
  absl::StatusOr<absl::Duration> Since(const EventState& earlier) const override {
    return absl::FromChrono(mark_->time - static_cast<const CpuEvent&>(earlier).mark_->time);
  }

 private:
  const std::shared_ptr<CpuBackend> backend_;
  const Scheduler::MarkPtr mark_;
};

}  // namespace

std::shared_ptr<Backend> CpuBackend::Shared() {
  static Mutex mutex;
  static std::weak_ptr<Backend> shared;
  const MutexLock lock(mutex);
  std::shared_ptr<Backend> backend = shared.lock();
  if (!backend) shared = backend = std::make_shared<CpuBackend>();
  return backend;
}

absl::StatusOr<std::shared_ptr<std::byte>> CpuBackend::Allocate(MemoryKind kind, int64_t bytes) {
  const int64_t physical = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // Scattered fragments of a large pool would miss the TLB on every small page.
  const bool large = bytes >= 32 * kHugePage;
  void* memory = nullptr;
  if (bytes > physical || posix_memalign(&memory, large ? kHugePage : 256, bytes) != 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot allocate ", bytes, " bytes on a machine with ", physical));
  }
  if (large) madvise(memory, bytes, MADV_HUGEPAGE);
  const AddressRange range = {static_cast<std::byte*>(memory),
                              static_cast<std::byte*>(memory) + bytes};
  std::shared_ptr<std::byte> owner(range.begin, [backend = self(), range](std::byte* begin) {
    backend->Unregister(range);
    std::free(begin);
  });
  if (kind == MemoryKind::kPinned) KVTIER_RETURN_IF_ERROR(Register(range));
  return owner;
}

absl::Status CpuBackend::Register(AddressRange range) {
  const MutexLock lock(mutex_);
  const auto next = registrations_.upper_bound(range.begin);
  if (next != registrations_.end() && next->second.begin < range.end) {
    return absl::AlreadyExistsError("part of the host memory is registered already");
  }
  registrations_.emplace(range.end, range);
  return absl::OkStatus();
}

void CpuBackend::Unregister(AddressRange range) {
  Synchronize().IgnoreError();
  const MutexLock lock(mutex_);
  registrations_.erase(range.end);
}

std::optional<AddressRange> CpuBackend::FindRegistration(const std::byte* address) {
  const MutexLock lock(mutex_);
  const auto next = registrations_.upper_bound(address);
  if (next == registrations_.end() || next->second.begin > address) return std::nullopt;
  return next->second;
}

absl::StatusOr<OwnedStream> CpuBackend::CreateStream(StreamPriority, const char*) {
  KVTIER_ASSIGN_OR_RETURN(const Stream stream, scheduler_.Open());
  return Access::Make<OwnedStream>(
      stream, std::shared_ptr<void>(stream.native(), [backend = self()](void* native) {
        backend->scheduler_.Close(Stream(native));
      }));
}

absl::StatusOr<EventPtr> CpuBackend::Record(Stream stream, Timing) {
  KVTIER_ASSIGN_OR_RETURN(Scheduler::MarkPtr mark, scheduler_.Record(stream));
  return EventPtr(std::make_shared<CpuEvent>(self(), std::move(mark)));
}

absl::Status CpuBackend::Wait(Stream stream, const EventPtr& event) {
  return scheduler_.Wait(stream, static_cast<const CpuEvent&>(*event).mark());
}

absl::Status CpuBackend::CheckCopySide(const std::byte* first, int64_t pitch,
                                       const StridedCopy& copy) {
  if (copy.rows > 1) KVTIER_RETURN_IF_ERROR(CheckRange("pitch", pitch, copy.width, kMaxCopyPitch));
  const std::optional<AddressRange> registration = FindRegistration(first);
  if (registration && first + (copy.rows - 1) * pitch + copy.width > registration->end) {
    return InvalidArgument("a copy runs past the end of its host registration");
  }
  return absl::OkStatus();
}

absl::Status CpuBackend::Copy(const StridedCopy& copy, Stream stream) {
  KVTIER_RETURN_IF_ERROR(CheckCopySide(copy.source, copy.source_pitch, copy));
  KVTIER_RETURN_IF_ERROR(CheckCopySide(copy.destination, copy.destination_pitch, copy));
  return Enqueue(stream, [copy] {
    for (int64_t row = 0; row < copy.rows; ++row) {
      std::memcpy(copy.destination + row * copy.destination_pitch,
                  copy.source + row * copy.source_pitch, copy.width);
    }
  });
}

absl::Status CpuBackend::Zero(AddressRange range, Stream stream) {
  return Enqueue(stream, [range] { std::memset(range.begin, 0, range.end - range.begin); });
}

absl::Status CpuBackend::Move(const MoveArgs& args, Stream stream) {
  return Enqueue(stream, [args] { args.packed ? RunPackedMove(args) : RunMove(args); });
}

absl::Status CpuBackend::MoveSlots(const SlotArgs& args, Stream stream) {
  return Enqueue(stream, [args] { RunSlotKernel(args); });
}

absl::Status CpuBackend::LookUpSlots(const SlotLookupArgs& args, Stream stream) {
  return Enqueue(stream, [args] { RunSlotLookup(args); });
}

absl::Status CpuBackend::CopyPages(const PageCopyArgs& args, Stream stream) {
  return Enqueue(stream, [args] { RunPageCopy(args); });
}

absl::Status CpuBackend::Enqueue(Stream stream, std::function<void()> work) {
  return scheduler_.Enqueue(stream, std::move(work));
}

absl::Status CpuBackend::Synchronize(Stream stream) {
  KVTIER_ASSIGN_OR_RETURN(const Scheduler::MarkPtr mark, scheduler_.Record(stream));
  return scheduler_.Synchronize(*mark);
}

}  // namespace kvtier::internal
