#include "runtime/cpu/cpu_move.h"

#include <cstring>

namespace kvtier::internal {

void RunMove(const MoveArgs& args) {
  const Divisor page_size(args.page_size);
  const int outer_count = args.strips_adjacent ? args.item_count : args.strip_count;
  const int inner_count = args.strips_adjacent ? args.strip_count : args.item_count;
  for (int outer = 0; outer < outer_count; ++outer) {
    for (int inner = 0; inner < inner_count; ++inner) {
      const Fragment fragment = args.strips_adjacent ? FindFragment(args, inner, outer, page_size)
                                                     : FindFragment(args, outer, inner, page_size);
      if (fragment.source == 0) continue;
      std::memcpy(reinterpret_cast<void*>(fragment.destination),
                  reinterpret_cast<const void*>(fragment.source), args.fragment_bytes);
    }
  }
}

}  // namespace kvtier::internal
