#pragma once

#include <cstdint>

#include "kvtier/types.h"

// The planner's crossover points and the lanes' sizes. The rates are loads on an H200 whose link
// gives 55.5 GB/s to one plain copy.
namespace kvtier::internal {

// The lanes' staging buffers, of one size by default. A scatter cannot start while a GEMM fills
// the card, so the link idles once the load's buffers are full. On an H100, with GEMMs as long as
// the load of a 32 MiB layer, the two together took 1.56, 1.39, 1.30 and 1.22 of either alone when
// the buffers held 16, 21, 24 and 26 MiB of it. Three default buffers hold it all.
inline constexpr int kLoadStages = 3;
inline constexpr int kBackupStages = 2;

// Each of these streams gets one kernel in between two of the model's, but each stream that waits
// slows the link. With 1, 2 and 3 for loads, a layer-wise load gave 0.97, 0.94 and 0.92 of the
// link, and kept 0.75, 0.85 and 0.85 of it beside a prefill.
inline constexpr int kScatterStreams = 2;
inline constexpr int kGatherStreams = 1;

// The model's own copy waits for one burst: 73 us at 4 MiB (51.7 GB/s), 250 us at 16 MiB (54.3
// GB/s).
inline constexpr int64_t kDirectBurstBytes = 14 * kMiB;

// Keeps a launch's byte count within 32 bits. A kernel does not hold up the copy engine.
inline constexpr int64_t kMappedBurstBytes = 256 * kMiB;

// Copies of 512 KiB give 41.6 GB/s and of 2 MiB 51.0, which is what the mapped kernel gives.
inline constexpr int64_t kMinCopyBytes = 2 * kMiB;

// Beside a model's GEMMs, a 2D copy with rows of 16 KiB gives about 30 GB/s, less than the mapped
// kernel, and with rows of 32 KiB 44.
inline constexpr int64_t kMinCopyRowBytes = 32 * kKiB;

// Groups of layers grow until their rows are this wide. A layer-wise load and GEMMs of the same
// length took 1.23 of either alone with rows of 36 KiB, and 1.17 with rows of 72 KiB.
inline constexpr int64_t kWideCopyRowBytes = 64 * kKiB;

// The same for a packed pool, whose groups grow a layer at a time: with the link's time to spare,
// the smallest group that keeps up is best. On an H100, 80 layers and their GEMMs
// took 1.13, 1.12, 1.10, 1.12 and 1.16 of the GEMMs alone with rows of 25, 37, 43, 49 and 61 KiB,
// and MLA's 61 layers 1.15, 1.06 and 1.10 with 28, 41 and 55 KiB.
inline constexpr int64_t kWidePackedRowBytes = 40 * kKiB;

// A copy costs about 3 us, so this many cost no more than a table upload and a launch.
inline constexpr int64_t kFewCopies = 4;
// Their rows may be narrower, since a few pages have few rows: some 0.5 us each.
inline constexpr int64_t kMinFewCopiesRowBytes = 16 * kKiB;

// On shuffled pages the mapped kernel reaches 0.38 of the link with pieces of 512 bytes, and about
// 0.9 once layers are grouped.
inline constexpr int64_t kMinMappedPieceBytes = 4 * kKiB;
// Shorter pieces take about as long as these, so a smaller first group would come no sooner.
inline constexpr int64_t kMinFirstPieceBytes = kKiB;

// A group of layers takes at least some 75 us of the link, beside a few for its launch and event.
inline constexpr int64_t kMinGroupBytes = 4 * kMiB;

// Groups grow for the sake of DMA up to about this share of the layers. The last group's compute
// overlaps nothing, so an eighth costs a prefill 12%, still less than the mapped kernel's 33%.
inline constexpr int64_t kMaxGroupShare = 8;

// Queueing blocks after about 1,000 pending launches and copies on a stream. A plan that would put
// more than this on one goes through the mapped kernel, which needs few.
inline constexpr int64_t kMaxStreamCommands = 750;

// The mapped kernel tops out at 51 to 52 GB/s with 2 to 4 blocks.
inline constexpr int kMappedBlocks = 4;

// Fragments up to this long fill at most half of the kernel's tile, and get twice the blocks to
// keep as many bytes in flight. With 4 blocks, shuffled rows of 256 bytes gave 0.80 of an H100's
// link, and rows of 2 KiB 0.98.
inline constexpr int64_t kShortFragmentBytes = 256;

// On an H100, 4, 8 and 16 blocks moved shuffled packed pages of 16 tokens alike. Pages of one token
// loaded at 0.98 of the link with 4 blocks and 1.15 with 8, and no faster with 16.
inline constexpr int kPackedMappedBlocks = 8;

// A gather or scatter only has to end within the next burst's copy. On an H100, 8, 32 and 132
// blocks overlapped a prefill alike, and 16, 32 and 64 packed and unpacked alike.
inline constexpr int kStagedBlocks = 32;

}  // namespace kvtier::internal
