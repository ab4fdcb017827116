#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "kvtier/model_geometry.h"
#include "kvtier/step.h"
#include "replay/model_kernel.h"

namespace kvtier::tools::replay {

// One sequence's part of a step.
struct ModelInput {
  // Tokens that the cache claims to have, from the sequence's start. Only its first step has any.
  absl::Span<const Token> reused;
  absl::Span<const Token> fresh;
  // The sequence's length after this step.
  int64_t end = 0;
  // The hash of the sequence's earlier tokens, 0 at its start, which the model carries forward.
  uint64_t* prefix = nullptr;
};

// The rows that the stand-in model checks and writes in one layer group, in one step.
class GroupRows {
 public:
  // `index` is the group's place in the model.
  GroupRows(LayerGroup group, int index);

  // `prefixes` has the hash up to each reused and fresh token of `batch`, in order.
  absl::Status List(const Step& step, absl::Span<const ModelInput> batch,
                    absl::Span<const uint64_t> prefixes);

  absl::Span<const TokenRow> rows() const { return rows_; }
  // A state has no tokens, and is cut into rows so that a GPU can share it out.
  int64_t rows_in_a_page() const { return rows_in_a_page_; }

 private:
  absl::Status ListTokens(const Step& step, absl::Span<const ModelInput> batch,
                          const uint64_t* prefix);
  absl::Status ListStates(const Step& step, absl::Span<const ModelInput> batch,
                          const uint64_t* prefix);
  void Add(uint64_t prefix, PageId page, uint32_t row, bool check);

  LayerGroup group_;
  int index_;
  int64_t rows_in_a_page_;

  // Kept between steps for their capacity.
  std::vector<TokenRow> rows_;
  std::vector<int32_t> slots_;
  std::vector<int32_t> table_offsets_;
  std::vector<PageId> table_pages_;
  std::vector<PageId> sources_;
  std::vector<PageId> targets_;
};

}  // namespace kvtier::tools::replay
