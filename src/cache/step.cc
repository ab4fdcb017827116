#include "kvtier/step.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "cache/step_state.h"
#include "core/status.h"

namespace kvtier {
namespace {

using internal::OpenStep;
using internal::PageRun;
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

absl::Status CheckGroup(const OpenStep& step, int group, bool for_states = false) {
  const auto groups = step.cache().model().groups();
  KVTIER_RETURN_IF_ERROR(internal::CheckRange("group", group, 0, std::ssize(groups) - 1));
  if ((groups[group].kind == GroupKind::kRecurrent) == for_states) return absl::OkStatus();
  return internal::InvalidArgument(
      "group ", group, " is a ", GroupKindName(groups[group].kind), " group; it has ",
      for_states ? "page tables and slots, not states" : "states, not page tables or slots");
}

PageId* FillRow(const PageRun& run, PageId padding, PageId* out) {
  return std::copy(run.pages.begin(), run.pages.end(), std::fill_n(out, run.first, padding));
}

template <typename Position>
absl::Status FillPositionsOf(const OpenStep& step, absl::Span<Position> positions) {
  KVTIER_RETURN_IF_ERROR(CheckRoom("positions", positions.size(), step.sizes().tokens));
  Position* out = positions.begin();
  for (const Row& row : step.rows()) {
    std::iota(out, out + row.tokens, static_cast<Position>(row.start));
    out += row.tokens;
  }
  std::fill(out, positions.end(), 0);
  return absl::OkStatus();
}

template <typename Slot>
absl::Status FillSlotsOf(const OpenStep& step, absl::Span<Slot> slots, int group) {
  KVTIER_RETURN_IF_ERROR(CheckGroup(step, group));
  KVTIER_RETURN_IF_ERROR(CheckRoom("slots", slots.size(), step.sizes().tokens));
  const int64_t page_size = step.cache().page_size();
  Slot* out = slots.begin();
  for (const Row& row : step.rows()) {
    const PageRun run = row.pages(group);
    for (int64_t token = row.start; token < row.length();) {
      const int64_t offset = token % page_size;
      const int64_t first = run.pages[token / page_size - run.first] * page_size + offset;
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

absl::Status Step::FillPageTables(absl::Span<PageId> tables, int64_t width, PageId padding,
                                  int group) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(CheckGroup(step, group));
    const Sizes sizes = step.sizes();
    KVTIER_RETURN_IF_ERROR(
        internal::CheckRange("width", width, sizes.max_pages, internal::kMaxTokens));
    KVTIER_RETURN_IF_ERROR(CheckRoom("tables", tables.size(), sizes.rows * width));
    PageId* out = tables.begin();
    for (const Row& row : step.rows()) {
      std::fill(FillRow(row.pages(group), padding, out), out + width, padding);
      out += width;
    }
    std::fill(out, tables.end(), padding);
    return absl::OkStatus();
  });
}

absl::Status Step::FillPageTablesCsr(absl::Span<int32_t> offsets, absl::Span<PageId> pages,
                                     int group) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(CheckGroup(step, group));
    const Sizes sizes = step.sizes();
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("the step's number of pages", sizes.total_pages, 0,
                                                std::numeric_limits<int32_t>::max()));
    KVTIER_RETURN_IF_ERROR(CheckRoom("offsets", offsets.size(), sizes.rows + 1));
    KVTIER_RETURN_IF_ERROR(CheckRoom("pages", pages.size(), sizes.total_pages));
    int32_t* offset = offsets.begin();
    PageId* out = pages.begin();
    for (const Row& row : step.rows()) {
      *offset++ = out - pages.begin();
      out = FillRow(row.pages(group), 0, out);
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

absl::Status Step::FillSlots(absl::Span<int32_t> slots, int group) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillSlotsOf(step, slots, group); });
}

absl::Status Step::FillSlots(absl::Span<int64_t> slots, int group) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillSlotsOf(step, slots, group); });
}

absl::Status Step::FillPositions(absl::Span<int32_t> positions) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillPositionsOf(step, positions); });
}

absl::Status Step::FillPositions(absl::Span<int64_t> positions) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return FillPositionsOf(step, positions); });
}

absl::Status Step::FillQueryOffsets(absl::Span<int32_t> offsets) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(internal::CheckRange("the step's number of tokens", step.sizes().tokens,
                                                0, std::numeric_limits<int32_t>::max()));
    KVTIER_RETURN_IF_ERROR(CheckRoom("offsets", offsets.size(), step.sizes().rows + 1));
    int32_t* out = offsets.begin();
    int64_t tokens = 0;
    for (const Row& row : step.rows()) *out++ = std::exchange(tokens, tokens + row.tokens);
    std::fill(out, offsets.end(), tokens);
    return absl::OkStatus();
  });
}

absl::Status Step::FillStates(absl::Span<PageId> sources, absl::Span<PageId> targets,
                              int group) const {
  return WhileOpen(impl_, [&](const OpenStep& step) {
    KVTIER_RETURN_IF_ERROR(CheckGroup(step, group, /*for_states=*/true));
    KVTIER_RETURN_IF_ERROR(CheckRoom("sources", sources.size(), step.sizes().rows));
    KVTIER_RETURN_IF_ERROR(CheckRoom("targets", targets.size(), step.sizes().rows));
    std::ranges::fill(sources, kNoPage);
    std::ranges::fill(targets, kNoPage);
    for (size_t i = 0; i < step.rows().size(); ++i) {
      const PageRun run = step.rows()[i].pages(group);
      if (!run.pages.empty()) sources[i] = run.pages.front();
      targets[i] = run.next_state;
    }
    return absl::OkStatus();
  });
}

absl::Status Step::WaitLayer(int layer, Stream stream) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return step.WaitLayer(layer, stream); });
}

absl::Status Step::Wait(Stream stream) const {
  return WhileOpen(impl_, [&](const OpenStep& step) { return step.Wait(stream); });
}

absl::Status Step::Commit(Stream stream) const {
  return impl_ ? impl_->Commit(stream) : StepState::Ended();
}

}  // namespace kvtier
