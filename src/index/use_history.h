#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/types/span.h"
#include "index/reuse_model.h"

namespace kvtier::internal {

using StretchId = int32_t;
inline constexpr StretchId kNoStretch = -1;

// Remembers recent requests, cached or not, as *stretches*: consecutive pages with one past. It
// trains a ReuseModel on how long each waits for its next use.
//
// Pages are known by a few bits of their keys. A false match can only make a prediction worse.
// Keeps about 68 bytes for each page of capacity, or 2 MiB if that is more. Not thread-safe.
class UseHistory {
 public:
  // The pages of a request from `begin` to `end - 1`.
  struct Piece {
    int32_t begin = 0;
    int32_t end = 0;
    StretchId stretch = kNoStretch;
  };

  explicit UseHistory(int64_t capacity);

  // How many requests have been recorded, modulo 2^32.
  uint32_t now() const { return now_; }
  const ReuseModel& model() const { return model_; }

  // Records a request of at least one page that began `duration` requests ago, and advances the
  // clock. The pieces cover it.
  std::vector<Piece> Record(absl::Span<const uint32_t> fingerprints, uint32_t duration);
  // The stretches that a request's leading pages are in, as far as it remembers them.
  std::vector<Piece> Recall(absl::Span<const uint32_t> fingerprints) const;
  uint32_t TimeOf(StretchId id) const { return stretches_[id].past.time; }
  // For a stretch that was recorded at `time`. Empty if it has been forgotten.
  std::optional<float> HitDensity(StretchId id, uint32_t time) const;
  // The cache has lost a page that a hit on the stretch needs. Its density is 0 until it is used.
  void Spoil(StretchId id, uint32_t time) {
    if (stretches_[id].past.time == time) stretches_[id].spoilt = true;
  }
  // What a page of a window that ends in page `place` of a piece just recorded is worth, as a share
  // of the piece's density. Above 0.
  float WorthOfWindow(const Piece& piece, int32_t place, int64_t window) const;
  void Prefetch(StretchId id) const {
    if (id != kNoStretch) __builtin_prefetch(&stretches_[id].past);
  }

 private:
  // What a stretch inherits from the one that its pages were in.
  struct Past {
    uint32_t time = 0;
    // A running mean of the waits between uses.
    uint32_t gap = 0;
    uint16_t uses = 0;
    // Rises when requests part ways at its end, and falls when two in a row go the same way.
    uint8_t forks = 0;
  };
  struct Stretch {
    // One byte of each page's fingerprint. Empty in a free record.
    std::string tags;
    uint32_t name = 0;
    // Neighbours in its band's ring, oldest first.
    StretchId previous = kNoStretch;
    StretchId next = kNoStretch;
    // The root of its share of its request: long stretches matter more, but short ones must be
    // learnt too, as they stand in the way of their ancestors.
    float weight = 0;
    Past past;
    Traits traits;
    uint8_t band = 0;
    bool spoilt = false;
  };
  struct Match {
    int32_t begin = 0;
    int32_t end = 0;
    Past past;
    // Of the stretch as it was: its kind, and its pages that the request has left unused.
    Traits::Kind kind = Traits::kNew;
    int32_t unused = 0;
  };
  // How many requests have resumed so far before a stretch's end, by the distance's logarithm.
  struct Resumptions {
    std::array<float, Traits::kLevels> counts{};
    float total = 0;
  };

  void CountResumption(const Match& match);
  StretchId Find(absl::Span<const uint32_t> fingerprints, int32_t at) const;
  // How many of the stretch's pages the request has, from its page `at` on.
  size_t CountSame(StretchId id, absl::Span<const uint32_t> fingerprints, int32_t at) const;
  std::optional<Match> Claim(absl::Span<const uint32_t> fingerprints, int32_t at,
                             uint32_t duration);
  static Traits Describe(const Match& match, const Match* before, int32_t added);
  StretchId Add(absl::Span<const uint32_t> fingerprints, const Past& past, const Traits& traits,
                float weight);
  void Advance();

  void Name(StretchId id, uint32_t name);
  void Link(StretchId id, int band);
  void Unlink(StretchId id);
  void Forget(StretchId id);

  const int64_t max_stretches_;
  const int64_t max_tags_;
  ReuseModel model_;
  std::array<Resumptions, Traits::kKinds> resumptions_;
  // The first kBands records are the heads of the rings.
  std::deque<Stretch> stretches_;
  absl::flat_hash_map<uint32_t, StretchId> by_name_;
  StretchId first_free_ = kNoStretch;
  int64_t tags_ = 0;
  uint32_t now_ = 0;
};

}  // namespace kvtier::internal
