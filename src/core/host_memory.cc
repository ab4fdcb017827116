#include "core/host_memory.h"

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

constexpr int64_t kFillBatch = 32 * kMiB;
constexpr int64_t kMaxFillThreads = 16;

std::string LastError() { return std::generic_category().message(errno); }

absl::Status CannotMap(int64_t bytes) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot map ", bytes, " bytes of host memory: ", LastError()));
}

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

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> ReserveAddresses(int64_t bytes) {
  const int64_t mapped_bytes = bytes + kHugePage;
  void* mapping = mmap(nullptr, mapped_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return CannotMap(bytes);
  auto* start =
      reinterpret_cast<std::byte*>(RoundUp(reinterpret_cast<int64_t>(mapping), kHugePage));
  return std::shared_ptr<std::byte>(start, [=](std::byte*) { munmap(mapping, mapped_bytes); });
}

void FillInParallel(int64_t bytes, const MemoryGrant& grant,
                    absl::FunctionRef<void(int64_t, int64_t)> fill) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t begin = 0; (begin = next.fetch_add(kFillBatch)) < bytes;) {
      const int64_t end = std::min(begin + kFillBatch, bytes);
      grant.NoteFilled(end);
      fill(begin, end);
    }
  };
  const int64_t threads = std::min<int64_t>(
      {std::thread::hardware_concurrency(), kMaxFillThreads, DivideUp(bytes, kFillBatch)});
  std::vector<std::jthread> helpers;
  try {
    while (std::ssize(helpers) + 1 < threads) helpers.emplace_back(work);
  } catch (const std::system_error&) {
    Log(LogLevel::kInfo, "filling host memory with fewer threads than there are cores");
  }
  work();
  helpers.clear();
  grant.NoteFilled(bytes);  // The threads' notes may have come in any order.
}

absl::StatusOr<std::shared_ptr<std::byte>> MapHostMemory(int64_t bytes, int numa_node,
                                                         const MemoryGrant& grant) {
  KVTIER_ASSIGN_OR_RETURN(std::shared_ptr<std::byte> owner, ReserveAddresses(bytes));
  std::byte* const memory = owner.get();
  if (mprotect(memory, bytes, PROT_READ | PROT_WRITE) != 0) return CannotMap(bytes);
  // Both are advice: the pool works without them.
  madvise(memory, bytes, MADV_HUGEPAGE);
  madvise(memory, bytes, MADV_DONTFORK);
  if (numa_node >= 0) PreferNode(memory, bytes, numa_node);
  FillInParallel(bytes, grant, [&](int64_t begin, int64_t end) {
    for (int64_t at = begin; at < end; at += kSystemPage) {
      *static_cast<volatile std::byte*>(memory + at) = std::byte{0};
    }
  });
  return owner;
}

}  // namespace kvtier::internal
