#pragma once

#include <cstring>
#include <vector>

#include "index/entry_table.h"
#include "support/status_matchers.h"

namespace kvtier::test {

// The keys of a request. Those of different topics differ.
inline std::vector<PageKey> KeysOf(int topic, int pages) {
  std::vector<PageKey> keys(pages);
  for (int page = 0; page < pages; ++page) {
    const int name[] = {topic, page};
    std::memcpy(keys[page].bytes.data(), name, sizeof(name));
  }
  return keys;
}

inline internal::EntryTable NewTable(int64_t pages) {
  return Must(internal::EntryTable::Create(pages, /*page_size=*/1024, EvictionPolicy::kLru));
}

}  // namespace kvtier::test
