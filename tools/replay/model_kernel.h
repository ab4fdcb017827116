#pragma once

#include <cstddef>
#include <cstdint>

#include "replay/mix.h"

// The stand-in model's arithmetic, shared by the CPU and CUDA.
namespace kvtier::tools::replay {

// One token's place in every plane, and what belongs there.
struct alignas(16) TokenRow {
  uint64_t prefix;  // a hash of every token up to and including this one
  int32_t page;
  uint32_t token : 31;  // within the page
  uint32_t check : 1;   // compare the bytes; otherwise write them
};

struct PlaneRows {
  std::byte* base;
  int64_t page_stride;
  int64_t token_stride;
  int64_t row_bytes;
  bool aligned;  // the three above, and `base`, are multiples of 16
};

struct alignas(16) Chunk {
  uint64_t low;
  uint64_t high;
};

// The type is the one that CUDA's atomics take.
struct CheckCounts {
  unsigned long long verified_pages;
  unsigned long long mismatched_pages;
};

// Some tokens in some planes. All pointers are to device memory.
struct ModelPass {
  static constexpr int kInlineRows = 64;

  const PlaneRows* planes;  // all of the layer group's
  int first_plane;
  int plane_count;
  int last_plane_of_group;
  int row_count;
  // Null if the rows are in `inline_rows`, which spares a decode step its upload.
  const TokenRow* rows;
  // For each page, the last step that found it wrong, so that a step counts it once. Steps count
  // from 1.
  uint32_t* wrong_in_step;
  uint32_t step;
  CheckCounts* counts;
  TokenRow inline_rows[kInlineRows];
};

// Bytes `16 * index` and up of a token's row. Planes are numbered through all layers.
REPLAY_HOST_DEVICE inline Chunk KvChunk(uint64_t prefix, int plane, int64_t index) {
  const uint64_t low = Mix(prefix ^ (static_cast<uint64_t>(plane) << 40 | index));
  return {low, (low ^ low >> 29) * 0xD6E8FEB86659FD93};
}

// Writes or checks every `stride`-th chunk of a row, from `first`. False if a byte is wrong.
REPLAY_HOST_DEVICE inline bool VisitRow(const TokenRow& row, const PlaneRows& rows, int plane,
                                        int first, int stride) {
  std::byte* start = rows.base + row.page * rows.page_stride + row.token * rows.token_stride;
  uint64_t difference = 0;
  for (int64_t index = first; index * 16 < rows.row_bytes; index += stride) {
    const Chunk value = KvChunk(row.prefix, plane, index);
    if (!rows.aligned) {
      for (int i = 0; i < 16 && index * 16 + i < rows.row_bytes; ++i) {
        const auto byte = static_cast<uint8_t>((i < 8 ? value.low : value.high) >> (i % 8 * 8));
        uint8_t& held = reinterpret_cast<uint8_t*>(start)[index * 16 + i];
        if (row.check) {
          difference |= held ^ byte;
        } else {
          held = byte;
        }
      }
    } else if (row.check) {
      const Chunk held = reinterpret_cast<const Chunk*>(start)[index];
      difference |= (held.low ^ value.low) | (held.high ^ value.high);
    } else {
      reinterpret_cast<Chunk*>(start)[index] = value;
    }
  }
  return difference == 0;
}

// True for one visit of each checked page.
REPLAY_HOST_DEVICE inline bool CountsPage(const ModelPass& pass, const TokenRow& row, int plane) {
  return row.check && row.token == 0 && plane == pass.last_plane_of_group;
}

// These exist only in a build with CUDA. Each returns null, or an error's text.

// Makes the GPU current on this thread and loads the kernel, whose first launch would otherwise
// wait for every stream.
const char* PrepareCudaModel(int ordinal);
const char* LaunchCudaModel(const ModelPass& pass, int64_t widest_row_bytes, void* stream);

}  // namespace kvtier::tools::replay
