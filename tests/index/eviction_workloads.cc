#include "eviction_workloads.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <list>
#include <map>
#include <numbers>
#include <random>
#include <sstream>

namespace kvtier::test {
namespace {

constexpr int kTraceBlock = 512;

// The standard distributions differ between libraries, so these are spelled out.
class Source {
 public:
  explicit Source(uint64_t seed) : random_(seed) {}

  double Uniform() { return (static_cast<double>(random_() >> 11) + 0.5) * 0x1p-53; }
  double Around(double median, double spread) {
    const double radius = std::sqrt(-2 * std::log(Uniform()));
    return median * std::exp(spread * radius * std::cos(2 * std::numbers::pi * Uniform()));
  }
  Passage Text(double median_tokens, double spread = 0.7) {
    return {random_(), 1 + static_cast<int>(Around(median_tokens, spread))};
  }
  std::vector<Passage> Documents(int count) {
    std::vector<Passage> documents(count);
    for (Passage& document : documents) document = Text(4000, 0.5);
    return documents;
  }

 private:
  std::mt19937_64 random_;
};

Workload Earliest(int requests, const std::multimap<double, Prompt>& by_time) {
  Workload workload;
  for (const auto& [time, prompt] : by_time) {
    if (std::ssize(workload) < requests) workload.push_back(prompt);
  }
  return workload;
}

}  // namespace

Workload Chats(int requests, uint64_t seed, double gap) {
  Source source(seed);
  const Passage system = source.Text(600, 0);
  std::multimap<double, Prompt> by_time;
  for (int start = 0; start < 2 * requests; start += 3) {
    Prompt prompt = {system, source.Text(1500, 1)};
    const double pace = source.Around(gap, 0.5);
    const double goes_on = source.Uniform() < 0.5 ? 0.3 : 0.8;
    double time = start;
    do {
      by_time.emplace(time, prompt);
      time += source.Around(pace, 0.7);
      prompt.push_back(source.Text(400));
    } while (source.Uniform() < goes_on);
  }
  return Earliest(requests, by_time);
}

Workload AgentLoops(int requests, uint64_t seed, int agents, double jitter) {
  Source source(seed);
  const Passage tools = source.Text(1000, 0);
  std::multimap<double, Prompt> by_time;
  for (int agent = 0; agent < agents; ++agent) {
    for (double time = source.Uniform(); time < 2.0 * requests / agents;) {
      Prompt prompt = {tools, source.Text(1000)};
      for (int calls = 5 + static_cast<int>(20 * source.Uniform()); calls > 0; --calls) {
        by_time.emplace(time, prompt);
        time += source.Around(1, jitter);
        prompt.push_back(source.Text(300));
      }
    }
  }
  return Earliest(requests, by_time);
}

Workload SharedDocuments(int requests, uint64_t seed, int documents) {
  Source source(seed);
  const std::vector<Passage> texts = source.Documents(documents);
  Workload workload(requests);
  for (Prompt& prompt : workload) {
    const int rank = static_cast<int>(std::pow(documents + 1, source.Uniform())) - 1;
    prompt = {texts[rank], source.Text(300)};
  }
  return workload;
}

Workload RepeatedScan(int requests, uint64_t seed, int documents) {
  Source source(seed);
  const std::vector<Passage> texts = source.Documents(documents);
  Workload workload(requests);
  for (int i = 0; i < requests; ++i) workload[i] = {texts[i % documents], source.Text(100)};
  return workload;
}

Workload WithOneOffScans(const Workload& base, uint64_t seed) {
  Source source(seed);
  Workload workload;
  for (size_t i = 0; i < base.size(); ++i) {
    workload.push_back(base[i]);
    if (i % 200 != 199) continue;
    for (const Passage& text : source.Documents(80)) workload.push_back({text});
  }
  return workload;
}

Workload OneAfterAnother(const std::vector<Workload>& phases) {
  Workload workload;
  for (const Workload& phase : phases) workload.insert(workload.end(), phase.begin(), phase.end());
  return workload;
}

// A line's numbers are its timestamp, its input and output lengths, and then its block ids.
Workload ReadTrace(const std::string& path) {
  Workload workload;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::replace_if(
        line.begin(), line.end(), [](char c) { return c < '0' || c > '9'; }, ' ');
    std::istringstream numbers(line);
    int64_t unused = 0;
    int tokens = 0;
    numbers >> unused >> tokens >> unused;
    Prompt& prompt = workload.emplace_back();
    for (uint64_t id = 0; numbers >> id; tokens -= kTraceBlock) {
      prompt.push_back({id, std::min(tokens, kTraceBlock)});
    }
  }
  return workload;
}

// A page belongs to the passage in which it ends.
PagedWorkload::PagedWorkload(const Workload& workload, int tokens_per_page)
    : page_size(tokens_per_page) {
  std::map<std::pair<int, uint64_t>, int> first_pages;  // by the passage before, and the id
  for (const Prompt& prompt : workload) {
    std::vector<int>& pages = requests.emplace_back();
    int length = 0;
    int first = -1;
    for (const Passage& passage : prompt) {
      const int count = (length + passage.tokens) / page_size - length / page_size;
      const auto [found, is_new] = first_pages.try_emplace({first, passage.id}, distinct_pages);
      if (is_new) distinct_pages += std::max(count, kTraceBlock / page_size + 1);
      first = found->second;
      for (int i = 0; i < count; ++i) pages.push_back(first + i);
      length += passage.tokens;
    }
    tokens += length;
  }
}

std::vector<PageKey> KeysOf(const std::vector<int>& pages) {
  std::vector<PageKey> keys(pages.size());
  for (size_t i = 0; i < pages.size(); ++i) std::memcpy(&keys[i].bytes, &pages[i], sizeof(int));
  return keys;
}

double ReferenceLruHitRatio(const PagedWorkload& workload, int64_t capacity) {
  std::list<int> order;
  std::vector<std::list<int>::iterator> places(workload.distinct_pages, order.end());
  int64_t hits = 0;
  for (const std::vector<int>& pages : workload.requests) {
    for (int64_t i = std::min(std::ssize(pages), capacity) - 1; i >= 0; --i) {
      auto& place = places[pages[i]];
      if (place == order.end()) {
        place = order.insert(order.end(), pages[i]);
      } else {
        ++hits;
        order.splice(order.end(), order, place);
      }
    }
    for (; std::ssize(order) > capacity; order.pop_front()) places[order.front()] = order.end();
  }
  return workload.HitRatio(hits);
}

}  // namespace kvtier::test
