#include "runtime/cpu/cpu_move.h"

#include <cstring>

#include "kvtier/types.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace kvtier::internal {
namespace {

template <typename Copy>
void ForEachFragment(const MoveArgs& args, Copy copy) {
  const Divisor page_size(args.page_size);
  const int outer_count = args.strips_adjacent ? args.item_count : args.strip_count;
  const int inner_count = args.strips_adjacent ? args.strip_count : args.item_count;
  for (int outer = 0; outer < outer_count; ++outer) {
    for (int inner = 0; inner < inner_count; ++inner) {
      const Fragment fragment = args.strips_adjacent ? FindFragment(args, inner, outer, page_size)
                                                     : FindFragment(args, outer, inner, page_size);
      if (fragment.source == 0) continue;
      copy(reinterpret_cast<void*>(fragment.destination),
           reinterpret_cast<const void*>(fragment.source));
    }
  }
}

#ifdef __SSE2__
// One large memcpy bypasses the cache, which saves reading the destination. It cannot know to do so
// for many small fragments, so this does. False if the move is too small or misaligned for that.
bool MoveAroundTheCache(const MoveArgs& args) {
  constexpr int kLine = 64;
  constexpr int kWordsPerLine = kLine / sizeof(__m128i);
  const int64_t bytes = int64_t{args.fragment_bytes} * args.strip_count * args.item_count;
  if (bytes < 8 * kMiB || args.alignment != 16 || args.fragment_bytes % kLine != 0) return false;
  ForEachFragment(
      args, [lines = args.fragment_bytes / kLine](void* destination, const void* source) {
        auto* to = static_cast<__m128i*>(destination);
        const auto* from = static_cast<const __m128i*>(source);
        for (int line = 0; line < lines; ++line, to += kWordsPerLine, from += kWordsPerLine) {
          _mm_stream_si128(to, _mm_load_si128(from));
          _mm_stream_si128(to + 1, _mm_load_si128(from + 1));
          _mm_stream_si128(to + 2, _mm_load_si128(from + 2));
          _mm_stream_si128(to + 3, _mm_load_si128(from + 3));
        }
      });
  _mm_sfence();
  return true;
}
#else
bool MoveAroundTheCache(const MoveArgs&) { return false; }
#endif

}  // namespace

void RunMove(const MoveArgs& args) {
  if (MoveAroundTheCache(args)) return;
  ForEachFragment(args, [&](void* destination, const void* source) {
    std::memcpy(destination, source, args.fragment_bytes);
  });
}

}  // namespace kvtier::internal
