#include "kvtier/step.h"

#include <algorithm>
#include <limits>

#include "cache/step_state.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::OpenStep;
using internal::StepState;
using Row = OpenStep::Row;
using Sizes = OpenStep::Sizes;

Sizes SizesOf(const std::shared_ptr<StepState>& step) { return step ? step->sizes() : Sizes(); }

absl::Status WhileOpen(const std::shared_ptr<StepState>& step,
                       absl::FunctionRef<absl::Status(const OpenStep&)> read) {
  return step ? step->WhileOpen(read) : StepState::Ended();
}

absl::Status CheckRoom(const char* name, size_t size, int64_t needed) {
  if (static_cast<int64_t>(size) >= needed) return absl::OkStatus();
  return internal::InvalidArgument(name, " has room for ", size, " values; the step needs ",
                                   needed);
}

template <typename Slot>
absl::Status FillSlotsOf(const OpenStep& step, absl::Span<Slot> slots) {
  KVTIER_RETURN_IF_ERROR(CheckRoom("slots", slots.size(), step.sizes().tokens));
  const int64_t page_size = step.cache().page_size();
  Slot* out = slots.begin();
  for (const Row& row : step.rows()) {
    for (int64_t token = row.start; token < row.length();) {
      const int64_t offset = token % page_size;
      const int64_t first = row.pages[token / page_size] * page_size + offset;
      const int64_t count = std::min(page_size - offset, row.length() - token);
      for (int64_t i = 0; i < count; ++i) *out++ = static_cast<Slot>(first + i);
      token += count;
    }
  }
  std::fill(out, slots.end(), -1);
  return absl::OkStatus();
}

}  // namespace

int64_t Step::rows() const { return SizesOf(impl_).rows; }
int64_t Step::tokens() const { return SizesOf(impl_).tokens; }
int64_t Step::max_pages() const { return SizesOf(impl_).max_pages; }
int64_t Step::total_pages() const { return SizesOf(impl_).total_pages; }

absl::Status Step::FillPageTables(absl::Span<PageId> tables, int64_t width, PageId padding) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    const Sizes sizes = step.sizes();
    KVTIER_RETURN_IF_ERROR(
        internal::CheckRange("width", width, sizes.max_pages, internal::kMaxTokens));
    KVTIER_RETURN_IF_ERROR(CheckRoom("tables", tables.size(), sizes.rows * width));
    PageId* out = tables.begin();
    for (const Row& row : step.rows()) {
      const absl::Span<const PageId> pages = row.pages;
      out = std::fill_n(std::copy(pages.begin(), pages.end(), out), width - pages.size(), padding);
    }
    std::fill(out, tables.end(), padding);
    return absl::OkStatus();
  });
}

absl::Status Step::FillPageTablesCsr(absl::Span<int32_t> offsets, absl::Span<PageId> pages) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    const Sizes sizes = step.sizes();
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("the step's number of pages", sizes.total_pages, 0,
                                                std::numeric_limits<int32_t>::max()));
    KVTIER_RETURN_IF_ERROR(CheckRoom("offsets", offsets.size(), sizes.rows + 1));
    KVTIER_RETURN_IF_ERROR(CheckRoom("pages", pages.size(), sizes.total_pages));
    int32_t* offset = offsets.begin();
    PageId* out = pages.begin();
    for (const Row& row : step.rows()) {
      *offset++ = out - pages.begin();
      out = std::copy(row.pages.begin(), row.pages.end(), out);
    }
    std::fill(offset, offsets.end(), sizes.total_pages);
    std::fill(out, pages.end(), 0);
    return absl::OkStatus();
  });
}

absl::Status Step::FillLengths(absl::Span<int32_t> lengths) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(CheckRoom("lengths", lengths.size(), std::ssize(step.rows())));
    int32_t* out = lengths.begin();
    for (const Row& row : step.rows()) *out++ = row.length();
    std::fill(out, lengths.end(), 0);
    return absl::OkStatus();
  });
}

absl::Status Step::FillSlots(absl::Span<int32_t> slots) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillSlotsOf(step, slots); });
}

absl::Status Step::FillSlots(absl::Span<int64_t> slots) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillSlotsOf(step, slots); });
}

// A captured stream is refused even with nothing to wait for: a replay might have something.
absl::Status Step::WaitLayer(int layer, Stream stream) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    const int layers = step.cache().group().engine().device_pool().geometry().layers();
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("layer", layer, 0, layers - 1));
    KVTIER_RETURN_IF_ERROR(step.cache().link().backend().CheckNotCapturing(stream));
    for (const Transfer& load : step.loads()) KVTIER_RETURN_IF_ERROR(load.WaitLayer(layer, stream));
    return absl::OkStatus();
  });
}

absl::Status Step::Wait(Stream stream) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(step.cache().link().backend().CheckNotCapturing(stream));
    for (const Transfer& load : step.loads()) KVTIER_RETURN_IF_ERROR(load.Wait(stream));
    return absl::OkStatus();
  });
}

absl::Status Step::Commit(Stream stream) const {
  return impl_ ? impl_->Commit(stream) : StepState::Ended();
}

}  // namespace kvtier
