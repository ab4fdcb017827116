#include "stress/footprint.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

// A sanitizer replaces malloc, and then defines these.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::weak]] size_t __sanitizer_get_allocated_size(const volatile void* block);
extern "C" [[gnu::weak]] int __sanitizer_install_malloc_and_free_hooks(
    void (*on_malloc)(const volatile void* block, size_t bytes),
    void (*on_free)(const volatile void* block));
extern "C" int __real_posix_memalign(void** block, size_t alignment, size_t bytes);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace kvtier::test {
namespace {

bool IsSanitized() { return __sanitizer_get_allocated_size != nullptr; }

// The sanitizers' own total misses a large block that is freed just as another thread ends.
std::atomic<int64_t> sanitized_heap_bytes = 0;
thread_local const volatile void* last_counted = nullptr;

void OnMalloc(const volatile void* block, size_t /*bytes*/) {
  last_counted = block;
  sanitized_heap_bytes.fetch_add(__sanitizer_get_allocated_size(block), std::memory_order_relaxed);
}

void OnFree(const volatile void* block) {
  sanitized_heap_bytes.fetch_sub(__sanitizer_get_allocated_size(block), std::memory_order_relaxed);
}

const bool kHasHooks =
    IsSanitized() && __sanitizer_install_malloc_and_free_hooks(OnMalloc, OnFree) != 0;

// ThreadSanitizer reports the freeing of such a block, but not its making.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" int __wrap_posix_memalign(void** block, size_t alignment, size_t bytes) {
  last_counted = nullptr;
  const int error = __real_posix_memalign(block, alignment, bytes);
  if (error == 0 && kHasHooks && last_counted != *block) OnMalloc(*block, bytes);
  return error;
}

int64_t HeapKiB() {
  if (kHasHooks) return sanitized_heap_bytes / 1024;
  const struct mallinfo2 heap = mallinfo2();
  return (heap.uordblks + heap.hblkhd) / 1024;
}

int64_t ResidentMiB() {
  malloc_trim(0);
  int64_t mapped = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * getpagesize() >> 20;
}

int64_t Descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

struct Gauge {
  const char* unit;
  int64_t (*read)();
  int64_t slack;
};

// The slack covers the stores' idle connections and queues, the freed memory that a sanitizer keeps
// back, and what is bounded but takes hundreds of rounds to fill: the lanes' table rings with their
// events, and the learnt policy's history.
const std::array<Gauge, 3> kGauges = {{{"KiB of heap", HeapKiB, 1024},
                                       {"MiB resident", ResidentMiB, IsSanitized() ? 384 : 64},
                                       {"descriptors", Descriptors, 32}}};

}  // namespace

void Footprint::Sample() {
  for (size_t i = 0; i < kGauges.size(); ++i) samples_[i].push_back(kGauges[i].read());
}

std::string Footprint::ToString() const {
  std::vector<std::string> parts(kGauges.size());
  for (size_t i = 0; i < kGauges.size(); ++i) {
    parts[i] = absl::StrCat(samples_[i].back(), " ", kGauges[i].unit);
  }
  return absl::StrJoin(parts, ", ");
}

absl::Status Footprint::Check() const {
  std::vector<std::string> growths;
  for (size_t i = 0; i < kGauges.size(); ++i) {
    const std::vector<int64_t>& samples = samples_[i];
    const int64_t early = *std::max_element(samples.begin(), samples.begin() + samples.size() / 2);
    const int64_t late = *std::min_element(samples.end() - samples.size() / 4, samples.end());
    if (late <= early + kGauges[i].slack) continue;
    growths.push_back(absl::StrCat("from ", early, " to ", late, " ", kGauges[i].unit));
  }
  if (growths.empty()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("growth in memory: ", absl::StrJoin(growths, ", ")));
}

}  // namespace kvtier::test
