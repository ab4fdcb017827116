#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace kvtier::internal {

// Ages count requests, and fall into bands that grow by the square root of two. Band b starts at
// kBandStart[b].
inline constexpr int kBands = 48;
inline constexpr std::array<uint32_t, kBands + 1> kBandStart = [] {
  std::array<uint32_t, kBands + 1> starts{};
  double age = 2;
  for (int band = 1; band <= kBands; ++band, age *= 1.4142136) {
    starts[band] = std::max(starts[band - 1] + 1, static_cast<uint32_t>(age));
  }
  return starts;
}();

// The last band for any age beyond it.
int BandOf(int64_t age);

// What is known of a stretch of pages when a request has used it.
struct Traits {
  enum Kind : uint8_t {
    kNew,         // used once
    kContinued,   // used again, by one line of requests
    kShared,      // requests part ways at its end
    kPassedOver,  // a later request used what precedes it and turned elsewhere
    kKinds,
  };
  enum Feature { kConstant, kUses, kGap, kAdded, kLength, kForks, kFeatures };
  static constexpr int kLevels = 20;

  Kind kind = kNew;
  // Each is below kLevels. That of kConstant is 0, which lets the kind have an effect of its own.
  std::array<uint8_t, kFeatures> levels{};
};

// Learns the chance that a stretch which has waited until some band of ages is used within it.
//
// The chance is the band's rate over all traffic times one factor for each feature. A factor is
// the ratio of the uses seen to those that the factors before it predicted, so features that say
// the same thing do not count twice. Only correctly rounded arithmetic is used, so equal calls give
// equal answers on any machine that runs the same build. Not thread-safe.
class ReuseModel {
 public:
  ReuseModel();

  // A stretch has waited until the start of `band`. A negative weight takes that back.
  void CountWait(const Traits& traits, int band, float weight);
  // One that was counted as waiting in `band` has been used there.
  void CountUse(const Traits& traits, int band, float weight);
  // One request has passed.
  void Tick();

  // Expected hits for each unit of time that a page stays cached, if it is kept for the best
  // possible while. `age` is in `band`.
  float HitDensity(const Traits& traits, int band, uint32_t age) const;
  // The factor by which two densities must differ to be believed. It falls to 1 with experience.
  float Doubt() const;

 private:
  using ByBand = std::array<float, kBands>;
  struct Row {
    ByBand seen{};
    ByBand expected{};
    ByBand estimate{};
    bool active = false;

    void Fade(const ByBand& kept);
  };

  static int RowOf(const Traits& traits, int feature) {
    const int kind = traits.kind;
    return (kind * Traits::kFeatures + feature) * Traits::kLevels + traits.levels[feature];
  }
  void Refit();
  static void FitFactors(Row& row, float prior_uses);

  // Here `expected` counts the waits and `estimate` is a rate. In the others it is a factor.
  Row overall_;
  std::vector<Row> factors_;
  int64_t requests_ = 0;
  // No band from this one on can be reached soon.
  int horizon_ = 0;
};

}  // namespace kvtier::internal
