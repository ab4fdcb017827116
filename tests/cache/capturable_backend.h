#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "runtime/backend.h"

namespace kvtier::internal {

// A device on which a test can declare that one created stream is being captured in a graph.
class CapturableBackend final : public Backend {
 public:
  explicit CapturableBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  void BeginCapture(Stream stream) { captured_ = stream.native(); }
  void EndCapture() { captured_ = nullptr; }

  absl::Status CheckNotCapturing(Stream stream) override {
    if (stream == Stream() || stream.native() != captured_) return absl::OkStatus();
    return absl::FailedPreconditionError("the stream is being captured");
  }

  const DeviceInfo& info() const override { return inner_->info(); }
  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(MemoryKind kind, int64_t bytes) override {
    return inner_->Allocate(kind, bytes);
  }
  absl::Status Register(AddressRange range) override { return inner_->Register(range); }
  void Unregister(AddressRange range) override { return inner_->Unregister(range); }
  std::optional<AddressRange> FindRegistration(const std::byte* address) override {
    return inner_->FindRegistration(address);
  }
  bool KernelsReach(const void* address) override { return inner_->KernelsReach(address); }
  bool IsOneAllocation(AddressRange range) override { return inner_->IsOneAllocation(range); }
  absl::StatusOr<OwnedStream> CreateStream(StreamPriority priority, const char* name) override {
    return inner_->CreateStream(priority, name);
  }
  absl::StatusOr<EventPtr> Record(Stream stream, Timing timing) override {
    return inner_->Record(stream, timing);
  }
  absl::Status Wait(Stream stream, const EventPtr& event) override {
    return inner_->Wait(stream, event);
  }
  absl::Status Copy(const StridedCopy& copy, Stream stream) override {
    return inner_->Copy(copy, stream);
  }
  absl::Status Zero(AddressRange range, Stream stream) override {
    return inner_->Zero(range, stream);
  }
  absl::Status Move(const MoveArgs& args, Stream stream) override {
    return inner_->Move(args, stream);
  }
  absl::Status MoveSlots(const SlotArgs& args, Stream stream) override {
    return inner_->MoveSlots(args, stream);
  }
  absl::Status LookUpSlots(const SlotLookupArgs& args, Stream stream) override {
    return inner_->LookUpSlots(args, stream);
  }
  absl::Status CopyPages(const PageCopyArgs& args, Stream stream) override {
    return inner_->CopyPages(args, stream);
  }
  absl::Status Enqueue(Stream stream, std::function<void()> work) override {
    return inner_->Enqueue(stream, std::move(work));
  }
  absl::Status Synchronize(Stream stream) override { return inner_->Synchronize(stream); }
  absl::Status Synchronize() override { return inner_->Synchronize(); }
  uint64_t BeginRange(const char* name) override { return inner_->BeginRange(name); }
  void EndRange(uint64_t range) override { return inner_->EndRange(range); }

 private:
  const std::shared_ptr<Backend> inner_;
  std::atomic<void*> captured_ = nullptr;
};

}  // namespace kvtier::internal
