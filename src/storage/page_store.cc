#include "kvtier/page_store.h"

#include <exception>

#include "absl/container/flat_hash_map.h"
#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier {
namespace {

std::vector<absl::Status> Repeat(const absl::Status& status, size_t count) {
  return std::vector<absl::Status>(count, status);
}

absl::Status Check(std::string_view key) {
  return internal::CheckRange("a key's length", key.size(), 1, PageStore::kMaxKeyBytes);
}

template <typename Item>
absl::Status Check(const Item& item) {
  KVTIER_RETURN_IF_ERROR(Check(item.key));
  KVTIER_RETURN_IF_ERROR(
      internal::CheckRange("a page's length", item.page.size(), 1, PageStore::kMaxPageBytes));
  if (item.page.data() == nullptr) return internal::InvalidArgument("a page's address is null");
  return absl::OkStatus();
}

template <typename Item>
using Operation = void (PageStore::*)(absl::Span<const Item>, absl::Time, absl::Span<absl::Status>);

// Returns why the operation did not run to its end.
template <typename Item>
absl::Status Attempt(PageStore& store, Operation<Item> operation, absl::Span<const Item> items,
                     absl::Time deadline, absl::Span<absl::Status> results) {
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("the deadline has passed");
  try {
    (store.*operation)(items, deadline, results);
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::InternalError(absl::StrCat("the store threw an exception: ", error.what()));
  } catch (...) {
    return absl::InternalError("the store threw an exception");
  }
}

template <typename Item>
std::vector<absl::Status> Call(PageStore& store, Operation<Item> operation,
                               absl::Span<const Item> items, absl::Time deadline) {
  if (items.empty()) return {};
  for (const Item& item : items) {
    if (const absl::Status status = Check(item); !status.ok()) return Repeat(status, items.size());
  }
  const absl::Status unset = absl::InternalError("the store gave no result for this key");
  std::vector<absl::Status> results = Repeat(unset, items.size());
  if (Attempt(store, operation, items, deadline, absl::MakeSpan(results)).ok()) return results;

  for (size_t i = 0; i < items.size(); ++i) {
    if (results[i] != unset) continue;
    const absl::Status status =
        Attempt(store, operation, items.subspan(i, 1), deadline, {&results[i], 1});
    if (!status.ok()) results[i] = status;
  }
  return results;
}

}  // namespace

std::vector<absl::Status> PageStore::Contains(absl::Span<const std::string_view> keys,
                                              absl::Time deadline) {
  return Call(*this, &PageStore::DoContains, keys, deadline);
}

std::vector<absl::Status> PageStore::Get(absl::Span<const Read> reads, absl::Time deadline) {
  return Call(*this, &PageStore::DoGet, reads, deadline);
}

std::vector<absl::Status> PageStore::Put(absl::Span<const Write> writes, absl::Time deadline) {
  // A store may finish writes in any order, so it gets only the last page of each key.
  std::vector<Write> distinct;
  absl::flat_hash_map<std::string_view, size_t> place;
  for (const Write& write : writes) {
    if (const absl::Status status = Check(write); !status.ok())
      return Repeat(status, writes.size());
    const auto [entry, is_new] = place.try_emplace(write.key, distinct.size());
    if (is_new) distinct.emplace_back();
    distinct[entry->second] = write;
  }
  const std::vector<absl::Status> answers =
      Call(*this, &PageStore::DoPut, absl::MakeConstSpan(distinct), deadline);
  std::vector<absl::Status> results;
  results.reserve(writes.size());
  for (const Write& write : writes) results.push_back(answers[place[write.key]]);
  return results;
}

std::vector<absl::Status> PageStore::Erase(absl::Span<const std::string_view> keys,
                                           absl::Time deadline) {
  return Call(*this, &PageStore::DoErase, keys, deadline);
}

}  // namespace kvtier
