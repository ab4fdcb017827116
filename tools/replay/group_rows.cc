#include "replay/group_rows.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/errors.h"

namespace kvtier::tools::replay {
namespace {

constexpr int64_t kMostStateRows = 256;

int64_t RowsInAPage(const LayerGroup& group) {
  if (group.kind != GroupKind::kRecurrent) return group.geometry.page_size();
  int64_t bytes = kMostStateRows * sizeof(Chunk);
  for (const PlaneSpec& plane : group.geometry.planes()) bytes = std::gcd(bytes, plane.page_bytes);
  return std::max<int64_t>(bytes / sizeof(Chunk), 1);
}

}  // namespace

GroupRows::GroupRows(LayerGroup group, int index)
    : group_(std::move(group)), index_(index), rows_in_a_page_(RowsInAPage(group_)) {}

absl::Status GroupRows::List(const Step& step, absl::Span<const ModelInput> batch,
                             absl::Span<const uint64_t> prefixes) {
  rows_.clear();
  return group_.kind == GroupKind::kRecurrent ? ListStates(step, batch, prefixes.data())
                                              : ListTokens(step, batch, prefixes.data());
}

// Each group has bytes of its own, so that a page in the wrong group shows.
void GroupRows::Add(uint64_t prefix, PageId page, uint32_t row, bool check) {
  rows_.push_back({prefix ^ static_cast<uint64_t>(index_) << 56, page, row, check});
}

// Reused tokens are found through the page tables, as attention finds them, and fresh ones through
// the slots.
absl::Status GroupRows::ListTokens(const Step& step, absl::Span<const ModelInput> batch,
                                   const uint64_t* prefix) {
  slots_.resize(step.tokens());
  RETURN_IF_ERROR(step.FillSlots(absl::MakeSpan(slots_), index_));
  if (std::ranges::any_of(batch, [](const ModelInput& input) { return !input.reused.empty(); })) {
    table_offsets_.resize(step.rows() + 1);
    table_pages_.resize(step.total_pages());
    RETURN_IF_ERROR(step.FillPageTablesCsr(absl::MakeSpan(table_offsets_),
                                           absl::MakeSpan(table_pages_), index_));
  }

  const uint32_t page_size = group_.geometry.page_size();
  const int32_t* slot = slots_.data();
  for (size_t row = 0; row < batch.size(); ++row) {
    const uint32_t reused = batch[row].reused.size();
    for (uint32_t at = group_.FirstPage(reused) * page_size; at < reused; ++at) {
      Add(prefix[at], table_pages_[table_offsets_[row] + at / page_size], at % page_size, true);
    }
    prefix += reused;
    for (const int32_t* end = slot + batch[row].fresh.size(); slot != end; ++slot) {
      Add(*prefix++, static_cast<PageId>(*slot / page_size), *slot % page_size, false);
    }
  }
  return absl::OkStatus();
}

// A hit's state is checked. Only a state on a page boundary can become one, so no other is written.
absl::Status GroupRows::ListStates(const Step& step, absl::Span<const ModelInput> batch,
                                   const uint64_t* prefix) {
  sources_.resize(step.rows());
  targets_.resize(step.rows());
  RETURN_IF_ERROR(step.FillStates(absl::MakeSpan(sources_), absl::MakeSpan(targets_), index_));
  const auto add_state = [&](uint64_t hash, PageId page, bool check) {
    for (uint32_t row = 0; row < rows_in_a_page_; ++row) Add(Mix(hash + row), page, row, check);
  };
  for (size_t row = 0; row < batch.size(); ++row) {
    const ModelInput& input = batch[row];
    if (!input.reused.empty()) {
      if (sources_[row] == kNoPage) return absl::InternalError("a hit came without its state");
      add_state(prefix[input.reused.size() - 1], sources_[row], true);
    }
    prefix += input.reused.size() + input.fresh.size();
    if (input.end % group_.geometry.page_size() == 0) add_state(prefix[-1], targets_[row], false);
  }
  return absl::OkStatus();
}

}  // namespace kvtier::tools::replay
