#include "host_pool/host_memory.h"

#include <numaif.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>
#include <vector>

#include "core/arithmetic.h"
#include "core/log.h"
#include "core/status.h"
#include "kvtier/types.h"

namespace kvtier::internal {
namespace {

constexpr int64_t kSmallPage = 4 * kKiB;
constexpr int64_t kHugePage = 2 * kMiB;
constexpr int64_t kTouchBatch = 32 * kMiB;
constexpr int64_t kMaxTouchThreads = 16;

std::string LastError() { return std::generic_category().message(errno); }

void PreferNode(std::byte* memory, int64_t bytes, int node) {
  constexpr int kBits = 8 * sizeof(unsigned long);
  // The kernel ignores the last bit of the size that it is given, hence the spare word.
  std::vector<unsigned long> mask(node / kBits + 2);
  mask[node / kBits] = 1UL << (node % kBits);
  if (mbind(memory, bytes, MPOL_PREFERRED, mask.data(), mask.size() * kBits, 0) != 0) {
    Log(LogLevel::kWarning, absl::StrCat("cannot place the host pool on NUMA node ", node, " (",
                                         LastError(), "), so transfers may be slower"));
  }
}

void TouchInParallel(std::byte* memory, int64_t bytes) {
  std::atomic<int64_t> next = 0;
  const auto touch = [&] {
    for (int64_t begin = 0; (begin = next.fetch_add(kTouchBatch)) < bytes;) {
      const int64_t end = std::min(begin + kTouchBatch, bytes);
      for (int64_t at = begin; at < end; at += kSmallPage) {
        *static_cast<volatile std::byte*>(memory + at) = std::byte{0};
      }
    }
  };
  const int64_t threads = std::min<int64_t>(
      {std::thread::hardware_concurrency(), kMaxTouchThreads, DivideUp(bytes, kTouchBatch)});
  std::vector<std::jthread> helpers;
  try {
    while (std::ssize(helpers) + 1 < threads) helpers.emplace_back(touch);
  } catch (const std::system_error&) {
    Log(LogLevel::kInfo, "touching the host pool with fewer threads than there are cores");
  }
  touch();
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes, int numa_node) {
  // The slack that aligns the start is address space only: nothing touches it.
  const int64_t mapped_bytes = bytes + kHugePage;
  void* mapping =
      mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot map ", bytes, " bytes of host memory: ", LastError()));
  }
  auto* memory =
      reinterpret_cast<std::byte*>(RoundUp(reinterpret_cast<int64_t>(mapping), kHugePage));
  // Both are advice: the pool works without them.
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTFORK);
  if (numa_node >= 0) PreferNode(memory, bytes, numa_node);
  TouchInParallel(memory, bytes);
  return std::shared_ptr<std::byte>(memory, [=](std::byte*) { munmap(mapping, mapped_bytes); });
}

}  // namespace kvtier::internal
