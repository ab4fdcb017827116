#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvtier/page_index.h"

namespace kvtier::test {

// Some tokens. Passages with equal ids, after equal passages, are the same text.
struct Passage {
  uint64_t id = 0;
  int tokens = 0;
};
using Prompt = std::vector<Passage>;
using Workload = std::vector<Prompt>;

// Workloads with different seeds share no text.

// Conversations that each go on at their own pace, about `gap` requests between turns.
Workload Chats(int requests, uint64_t seed, double gap);
// Agents whose context grows with each tool call. `jitter` is the spread of the calls' durations.
Workload AgentLoops(int requests, uint64_t seed, int agents, double jitter);
// One-off questions about documents, a few of which are much more popular than the rest.
Workload SharedDocuments(int requests, uint64_t seed, int documents);
// The same documents in the same order, over and over.
Workload RepeatedScan(int requests, uint64_t seed, int documents);
// `base`, with bursts of text that never comes back.
Workload WithOneOffScans(const Workload& base, uint64_t seed);
Workload OneAfterAnother(const std::vector<Workload>& phases);
// A trace in Mooncake's format. Empty if the file cannot be read.
Workload ReadTrace(const std::string& path);

// A workload as the full pages of each request, numbered from 0.
struct PagedWorkload {
  PagedWorkload(const Workload& workload, int tokens_per_page);

  double HitRatio(int64_t hit_pages) const {
    return static_cast<double>(hit_pages * page_size) / static_cast<double>(tokens);
  }

  int page_size;
  std::vector<std::vector<int>> requests;
  int distinct_pages = 0;
  int64_t tokens = 0;
};

std::vector<PageKey> KeysOf(const std::vector<int>& pages);

// The hit ratio of an LRU list that shares no code with the library.
double ReferenceLruHitRatio(const PagedWorkload& workload, int64_t capacity);

}  // namespace kvtier::test
