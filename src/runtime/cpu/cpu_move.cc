#include "runtime/cpu/cpu_move.h"

#include <cstring>

#include "kvtier/types.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace kvtier::internal {
namespace {

template <typename Copy>
void ForEachFragment(const MoveArgs& args, Copy copy) {
  const Divisor page_size(args.page_size);
  // Small fragments follow host memory. Large ones go faster plane by plane.
  const bool by_item = args.strips_adjacent && args.fragment_bytes < 4 * kKiB;
  const int outer_count = by_item ? args.item_count : args.strip_count;
  const int inner_count = by_item ? args.strip_count : args.item_count;
  for (int outer = 0; outer < outer_count; ++outer) {
    for (int inner = 0; inner < inner_count; ++inner) {
      const Fragment fragment = by_item ? FindFragment(args, inner, outer, page_size)
                                        : FindFragment(args, outer, inner, page_size);
      if (fragment.source == 0) continue;
      copy(reinterpret_cast<void*>(fragment.destination),
           reinterpret_cast<const void*>(fragment.source), args.fragment_bytes);
    }
  }
}

void CopyFragment(void* destination, const void* source, int bytes) {
  std::memcpy(destination, source, bytes);
}

#ifdef __x86_64__
__attribute__((target("avx"))) void StreamFragment(void* destination, const void* source,
                                                   int bytes) {
  constexpr int kLine = 2 * sizeof(__m256i);
  if ((reinterpret_cast<uint64_t>(destination) | bytes) % kLine != 0) {
    return CopyFragment(destination, source, bytes);
  }
  auto* to = static_cast<__m256i*>(destination);
  const auto* from = static_cast<const __m256i*>(source);
  for (int done = 0; done < bytes; done += kLine, to += 2, from += 2) {
    _mm256_stream_si256(to, _mm256_loadu_si256(from));
    _mm256_stream_si256(to + 1, _mm256_loadu_si256(from + 1));
  }
}
#endif

}  // namespace

void RunMove(const MoveArgs& args) {
#ifdef __x86_64__
  // One large memcpy bypasses the cache, which saves reading the destination. It cannot know to do
  // so for many small fragments.
  const int64_t bytes = int64_t{args.fragment_bytes} * args.strip_count * args.item_count;
  if (bytes >= 8 * kMiB && __builtin_cpu_supports("avx")) {
    ForEachFragment(args, StreamFragment);
    return _mm_sfence();
  }
#endif
  ForEachFragment(args, CopyFragment);
}

}  // namespace kvtier::internal
