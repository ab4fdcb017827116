#include "runtime/cpu/cpu_move.h"

#include <cstddef>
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
constexpr int kLine = 2 * sizeof(__m256i);

template <int kBytes>
__attribute__((target("avx"))) void StreamPiece(std::byte* destination, const std::byte* source) {
  constexpr int kWords = kBytes / sizeof(__m256i);
  __m256i words[kWords];
  for (int i = 0; i < kWords; ++i) {
    words[i] = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source) + i);
  }
  for (int i = 0; i < kWords; ++i) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(destination) + i, words[i]);
  }
}

__attribute__((target("avx"))) void StreamFragment(void* destination, const void* source,
                                                   int bytes) {
  if ((reinterpret_cast<uint64_t>(destination) | bytes) % kLine != 0) {
    return CopyFragment(destination, source, bytes);
  }
  auto* to = static_cast<std::byte*>(destination);
  const auto* from = static_cast<const std::byte*>(source);
  // Both halves at once keep more reads in flight. On an EPYC that gains 8%; quarters lose 65%.
  constexpr int kPiece = 2 * kLine;
  const int half = bytes / (2 * kPiece) * kPiece;
  for (int at = 0; at < half; at += kPiece) {
    StreamPiece<kPiece>(to + at, from + at);
    StreamPiece<kPiece>(to + half + at, from + half + at);
  }
  for (int at = 2 * half; at < bytes; at += kLine) StreamPiece<kLine>(to + at, from + at);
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
