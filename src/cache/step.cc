#include "kvtier/step.h"

#include <algorithm>
#include <limits>

#include "cache/step_state.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::StepRow;
using internal::StepState;

struct Sizes {
  int64_t rows = 0;
  int64_t tokens = 0;
  int64_t max_pages = 0;
  int64_t total_pages = 0;
};

Sizes Measure(const StepState& step) {
  Sizes sizes = {.rows = std::ssize(step.rows)};
  for (const StepRow& row : step.rows) {
    sizes.tokens += row.tokens;
    sizes.max_pages = std::max<int64_t>(sizes.max_pages, std::ssize(row.sequence->pages));
    sizes.total_pages += std::ssize(row.sequence->pages);
  }
  return sizes;
}

Sizes LockAndMeasure(const std::shared_ptr<StepState>& step) {
  if (!step) return {};
  const std::lock_guard lock(step->cache->mutex);
  return Measure(*step);
}

absl::Status Ended() { return absl::FailedPreconditionError("the step has ended"); }

// Runs `work` on the step, under the lock, if it is open.
template <typename Work>
absl::Status WhileOpen(const std::shared_ptr<StepState>& step, Work work) {
  if (!step) return Ended();
  const std::lock_guard lock(step->cache->mutex);
  return step->open ? work(*step) : Ended();
}

absl::Status CheckRoom(const char* name, size_t size, int64_t needed) {
  if (static_cast<int64_t>(size) >= needed) return absl::OkStatus();
  return internal::InvalidArgument(name, " has room for ", size, " values; the step needs ",
                                   needed);
}

template <typename Slot>
absl::Status FillSlotsOf(const StepState& step, absl::Span<Slot> slots) {
  KVTIER_RETURN_IF_ERROR(CheckRoom("slots", slots.size(), Measure(step).tokens));
  const int64_t page_size = step.cache->page_size;
  Slot* out = slots.begin();
  for (const StepRow& row : step.rows) {
    for (int64_t token = row.sequence->computed; token < row.length();) {
      const int64_t offset = token % page_size;
      const int64_t first = row.sequence->pages[token / page_size] * page_size + offset;
      const int64_t count = std::min(page_size - offset, row.length() - token);
      for (int64_t i = 0; i < count; ++i) *out++ = static_cast<Slot>(first + i);
      token += count;
    }
  }
  std::fill(out, slots.end(), -1);
  return absl::OkStatus();
}

}  // namespace

int64_t Step::rows() const { return LockAndMeasure(impl_).rows; }
int64_t Step::tokens() const { return LockAndMeasure(impl_).tokens; }
int64_t Step::max_pages() const { return LockAndMeasure(impl_).max_pages; }
int64_t Step::total_pages() const { return LockAndMeasure(impl_).total_pages; }

absl::Status Step::FillPageTables(absl::Span<PageId> tables, int64_t width, PageId padding) const {
  return WhileOpen(impl_, [&](const StepState& step) {
    const Sizes sizes = Measure(step);
    KVTIER_RETURN_IF_ERROR(
        internal::CheckRange("width", width, sizes.max_pages, internal::kMaxTokens));
    KVTIER_RETURN_IF_ERROR(CheckRoom("tables", tables.size(), sizes.rows * width));
    PageId* out = tables.begin();
    for (const StepRow& row : step.rows) {
      const std::vector<PageId>& pages = row.sequence->pages;
      out = std::fill_n(std::copy(pages.begin(), pages.end(), out), width - pages.size(), padding);
    }
    std::fill(out, tables.end(), padding);
    return absl::OkStatus();
  });
}

absl::Status Step::FillPageTablesCsr(absl::Span<int32_t> offsets, absl::Span<PageId> pages) const {
  return WhileOpen(impl_, [&](const StepState& step) {
    const Sizes sizes = Measure(step);
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("the step's number of pages", sizes.total_pages, 0,
                                                std::numeric_limits<int32_t>::max()));
    KVTIER_RETURN_IF_ERROR(CheckRoom("offsets", offsets.size(), sizes.rows + 1));
    KVTIER_RETURN_IF_ERROR(CheckRoom("pages", pages.size(), sizes.total_pages));
    int32_t* offset = offsets.begin();
    PageId* out = pages.begin();
    for (const StepRow& row : step.rows) {
      *offset++ = out - pages.begin();
      out = std::copy(row.sequence->pages.begin(), row.sequence->pages.end(), out);
    }
    std::fill(offset, offsets.end(), sizes.total_pages);
    std::fill(out, pages.end(), 0);
    return absl::OkStatus();
  });
}

absl::Status Step::FillLengths(absl::Span<int32_t> lengths) const {
  return WhileOpen(impl_, [&](const StepState& step) {
    KVTIER_RETURN_IF_ERROR(CheckRoom("lengths", lengths.size(), std::ssize(step.rows)));
    int32_t* out = lengths.begin();
    for (const StepRow& row : step.rows) *out++ = row.length();
    std::fill(out, lengths.end(), 0);
    return absl::OkStatus();
  });
}

absl::Status Step::FillSlots(absl::Span<int32_t> slots) const {
  return WhileOpen(impl_, [&](const StepState& step) { return FillSlotsOf(step, slots); });
}

absl::Status Step::FillSlots(absl::Span<int64_t> slots) const {
  return WhileOpen(impl_, [&](const StepState& step) { return FillSlotsOf(step, slots); });
}

// A captured stream is refused even with nothing to wait for: a replay might have something.
absl::Status Step::WaitLayer(int layer, Stream stream) const {
  return WhileOpen(impl_, [&](const StepState& step) {
    const int layers = step.cache->engine.device_pool().geometry().layers();
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("layer", layer, 0, layers - 1));
    KVTIER_RETURN_IF_ERROR(step.cache->backend.CheckNotCapturing(stream));
    for (const Transfer& load : step.loads) KVTIER_RETURN_IF_ERROR(load.WaitLayer(layer, stream));
    return absl::OkStatus();
  });
}

absl::Status Step::Wait(Stream stream) const {
  return WhileOpen(impl_, [&](const StepState& step) {
    KVTIER_RETURN_IF_ERROR(step.cache->backend.CheckNotCapturing(stream));
    for (const Transfer& load : step.loads) KVTIER_RETURN_IF_ERROR(load.Wait(stream));
    return absl::OkStatus();
  });
}

absl::Status Step::Commit(Stream stream) const { return impl_ ? impl_->Commit(stream) : Ended(); }

}  // namespace kvtier
