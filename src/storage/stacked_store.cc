#include "storage/stacked_store.h"

#include <algorithm>
#include <iterator>
#include <numeric>

#include "core/status.h"
#include "kvtier/stores.h"

namespace kvtier {
namespace {

class StackedStore final : public PageStore {
 public:
  explicit StackedStore(std::vector<std::shared_ptr<PageStore>> stores)
      : stores_(std::move(stores)) {}

  const std::vector<std::shared_ptr<PageStore>>& stores() const { return stores_; }

 private:
  template <typename Item>
  using Call = std::vector<absl::Status> (PageStore::*)(absl::Span<const Item>, absl::Time);

  // Asks each store for what the nearer ones lack. Returns which store had each item; for a miss,
  // the nearest.
  template <typename Item>
  std::vector<size_t> Search(Call<Item> call, absl::Span<const Item> items, absl::Time deadline,
                             absl::Span<absl::Status> results) {
    std::vector<size_t> found_in(items.size());
    std::vector<size_t> missing(items.size());
    std::iota(missing.begin(), missing.end(), 0);
    for (size_t level = 0; level < stores_.size() && !missing.empty(); ++level) {
      std::vector<Item> batch;
      batch.reserve(missing.size());
      for (const size_t i : missing) batch.push_back(items[i]);
      const std::vector<absl::Status> answers = (*stores_[level].*call)(batch, deadline);
      for (size_t n = 0; n < missing.size(); ++n) {
        const size_t i = missing[n];
        // A failure says more than another store's plain miss.
        if (level == 0 || answers[n].ok() || absl::IsNotFound(results[i])) results[i] = answers[n];
        if (answers[n].ok()) found_in[i] = level;
      }
      std::erase_if(missing, [&](size_t i) { return results[i].ok(); });
    }
    return found_in;
  }

  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override {
    Search(&PageStore::Contains, keys, deadline, results);
  }

  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    const std::vector<size_t> found_in = Search(&PageStore::Get, reads, deadline, results);
    for (size_t level = 0; level + 1 < stores_.size(); ++level) {
      std::vector<Write> copies;
      for (size_t i = 0; i < reads.size(); ++i) {
        if (found_in[i] > level) copies.push_back({reads[i].key, reads[i].page});
      }
      stores_[level]->Put(copies, deadline);  // The read is good even if its copy fails.
    }
  }

  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    for (size_t level = 0; level < stores_.size(); ++level) {
      const std::vector<absl::Status> answers = stores_[level]->Put(writes, deadline);
      std::vector<std::string_view> refused;
      for (size_t i = 0; i < writes.size(); ++i) {
        if (level == 0 || answers[i].ok()) results[i] = answers[i];
        if (!answers[i].ok()) refused.push_back(writes[i].key);
      }
      // An old page left here would hide the new one in a farther store.
      if (level + 1 < stores_.size()) stores_[level]->Erase(refused, deadline);
    }
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override {
    std::fill(results.begin(), results.end(), absl::OkStatus());
    // Farthest first, so that a read meanwhile finds less to copy back.
    for (auto store = stores_.rbegin(); store != stores_.rend(); ++store) {
      const std::vector<absl::Status> answers = (*store)->Erase(keys, deadline);
      for (size_t i = 0; i < keys.size(); ++i) results[i].Update(answers[i]);
    }
  }

  const std::vector<std::shared_ptr<PageStore>> stores_;
};

}  // namespace

std::vector<PageStore*> internal::LevelsOf(PageStore& store) {
  const auto* stack = dynamic_cast<const StackedStore*>(&store);
  if (stack == nullptr) return {&store};
  std::vector<PageStore*> levels;
  for (const std::shared_ptr<PageStore>& member : stack->stores()) {
    std::ranges::copy(LevelsOf(*member), std::back_inserter(levels));
  }
  return levels;
}

absl::StatusOr<std::shared_ptr<PageStore>> StackStores(
    std::vector<std::shared_ptr<PageStore>> stores) {
  if (stores.empty())
    return internal::InvalidArgument("stores is empty; a stack needs one or more");
  for (size_t i = 0; i < stores.size(); ++i) {
    if (stores[i] == nullptr) return internal::InvalidArgument("stores[", i, "] is null");
  }
  return std::make_shared<StackedStore>(std::move(stores));
}

}  // namespace kvtier
