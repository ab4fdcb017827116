#include "cache_ops/model.h"

namespace kvtier::test {
namespace {

class FindSlots : public CacheOpsFixture {
 protected:
  const int32_t* List(const Indices& entries) {
    return static_cast<const int32_t*>(OnDevice(entries, /*as_int64=*/false).data());
  }

  absl::Status Queue(const PageTablesView& tables, const Indices& expected) {
    const int64_t bytes = std::ssize(expected) * 8;
    Memory& slots = NewMemory(bytes);
    const absl::Status status = ops().FindSlots(
        tables, {reinterpret_cast<int64_t*>(slots.data()), expected.size()}, stream());
    if (status.ok()) slots.Expect(0, expected.data(), bytes);
    return status;
  }
};
KVTIER_TEST_ON_EACH_DEVICE(FindSlots);

TEST_P(FindSlots, EachRowGetsItsTokensSlotAndTheOthersArePadding) {
  for (const int sequences : {1, 2, 7, 64}) {
    constexpr int kMaxPages = 20;
    constexpr int kStride = 23;
    const int page_size = 3 + sequences % 5;
    Indices pages = Distinct(int64_t{sequences} * kStride, 1 << 16, random_);
    pages[1] = -1;
    Indices expected = {-1, -1};
    Indices row_starts = {2};
    Indices first_tokens;
    for (int sequence = 0; sequence < sequences; ++sequence) {
      Indices all;
      for (const int64_t page : absl::MakeSpan(&pages[int64_t{sequence} * kStride], kMaxPages)) {
        for (int i = 0; i < page_size; ++i) all.push_back(page < 0 ? -1 : page * page_size + i);
      }
      const auto first =
          all.begin() + first_tokens.emplace_back(sequence == 0 ? 0 : random_() % 20);
      expected.insert(expected.end(), first, sequence % 3 == 1 ? first : all.end() - sequence % 2);
      row_starts.push_back(std::ssize(expected));
    }
    expected.push_back(-1);
    ASSERT_OK(Queue({List(pages), sequences, kMaxPages, kStride, page_size, List(row_starts),
                     List(first_tokens)},
                    expected));
  }
  ASSERT_OK(Queue({.page_size = 16}, {-1, -1}));
  EXPECT_TRUE(AllAsExpected());
  EXPECT_OK(ops().TakeIndexError());
}

TEST_P(FindSlots, ATokenPastItsTableIsPaddingAndReported) {
  ASSERT_OK(Queue({List({5, 9}), 1, 1, 2, 2, List({0, 3})}, {10, 11, -1}));
  EXPECT_TRUE(AllAsExpected());
  EXPECT_TRUE(Fails(ops().TakeIndexError(), absl::StatusCode::kOutOfRange, {"row 2 was token 2"}));
}

TEST_P(FindSlots, BadTablesAreRefusedByName) {
  const int32_t* list = List({0, 1});
  EXPECT_TRUE(IsInvalid(Queue({list, -1, 1, 1, 1, list}, {0}), {"tables.sequences is -1"}));
  EXPECT_TRUE(IsInvalid(Queue({list, 1, -1, 1, 1, list}, {0}), {"tables.max_pages is -1"}));
  EXPECT_TRUE(IsInvalid(Queue({list, 1, 1, -1, 1, list}, {0}), {"tables.sequence_stride is -1"}));
  EXPECT_TRUE(IsInvalid(Queue({list, 1, 1, 1, 0, list}, {0}), {"tables.page_size is 0"}));
  EXPECT_TRUE(IsInvalid(Queue({nullptr, 1, 1, 1, 1, list}, {0}), {"tables.pages has no data"}));
  EXPECT_TRUE(IsInvalid(Queue({list, 1, 1, 1, 1}, {0}), {"tables.row_starts has no data"}));
  EXPECT_TRUE(AllAsExpected());
}

}  // namespace
}  // namespace kvtier::test
