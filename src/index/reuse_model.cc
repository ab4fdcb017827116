#include "index/reuse_model.h"

namespace kvtier::internal {
namespace {

constexpr int kRefitEvery = 32;
// Counts fade over this many requests, or over a few times their band's age if that is longer.
constexpr float kMemory = 4096;
constexpr float kMemoryInAges = 4;
// Two densities must differ twofold after this many requests, and by 6% after twice as many.
constexpr float kWarmUp = 512;

// A band with no data takes the rate of the one before it. Bands widen, so that ranks by recency.
constexpr float kFirstRate = 0.05F;
constexpr float kLeastRate = 1e-4F;
// The weights of the priors, as so many observations.
constexpr float kPriorWaits = 20;
constexpr float kPriorUsesOfKind = 1;
constexpr float kPriorUsesOfBand = 4;
constexpr float kPriorUsesOfRow = 8;
// The share of a band's counts that its neighbour borrows.
constexpr float kBorrowed = 0.5F;

}  // namespace

int BandOf(int64_t age) {
  return std::upper_bound(kBandStart.begin(), kBandStart.end() - 1, age) - kBandStart.begin() - 1;
}

ReuseModel::ReuseModel() : factors_(int{Traits::kKinds} * Traits::kFeatures * Traits::kLevels) {
  for (Row& row : factors_) row.estimate.fill(1);
  Refit();
}

void ReuseModel::CountWait(const Traits& traits, int band, float weight) {
  overall_.expected[band] += weight;
  float chance = overall_.estimate[band];
  for (int feature = 0; feature < Traits::kFeatures; ++feature) {
    Row& row = factors_[RowOf(traits, feature)];
    row.active = true;
    row.expected[band] += weight * chance;
    chance = std::min(1.0F, chance * row.estimate[band]);
  }
}

void ReuseModel::CountUse(const Traits& traits, int band, float weight) {
  overall_.seen[band] += weight;
  for (int feature = 0; feature < Traits::kFeatures; ++feature) {
    factors_[RowOf(traits, feature)].seen[band] += weight;
  }
}

void ReuseModel::Tick() {
  if (++requests_ % kRefitEvery == 0) Refit();
}

float ReuseModel::HitDensity(const Traits& traits, int band, uint32_t age) const {
  ByBand chances = overall_.estimate;
  for (int feature = 0; feature < Traits::kFeatures; ++feature) {
    const ByBand& factors = factors_[RowOf(traits, feature)].estimate;
    for (int b = 0; b < kBands; ++b) chances[b] = std::min(1.0F, chances[b] * factors[b]);
  }
  const auto width = [](int b) { return static_cast<float>(kBandStart[b + 1] - kBandStart[b]); };
  float part = static_cast<float>(kBandStart[band + 1] - age) / width(band);
  float waiting = 1;
  float time = 0;
  float best = 0;
  float hits = 0;
  // It stops once even a certain hit could not beat the best.
  for (int b = band; b < horizon_ && best * time < 1; ++b, part = 1) {
    time += waiting * part * width(b) * (1 - chances[b] / 2);
    const float used = waiting * part * chances[b];
    hits += used;
    waiting -= used;
    best = std::max(best, hits / time);
  }
  return best;
}

float ReuseModel::Doubt() const {
  const float youth = kWarmUp / static_cast<float>(requests_ + 1);
  return 1 + youth * youth * youth * youth;
}

void ReuseModel::Row::Fade(const ByBand& kept) {
  // Rounding to zero avoids denormals, and what a wait that was taken back may have overdrawn.
  const auto faded = [](float count) { return count < 1e-9F ? 0 : count; };
  for (int b = 0; b < kBands; ++b) {
    seen[b] = faded(seen[b] * kept[b]);
    expected[b] = faded(expected[b] * kept[b]);
  }
}

void ReuseModel::Refit() {
  horizon_ = BandOf(2 * (requests_ + kRefitEvery)) + 1;
  ByBand kept;
  for (int b = 0; b < kBands; ++b) {
    kept[b] = 1 - kRefitEvery / std::max(kMemory, kMemoryInAges * kBandStart[b + 1]);
  }
  overall_.Fade(kept);
  float rate = kFirstRate;
  for (int b = 0; b < kBands; ++b) {
    rate = (overall_.seen[b] + kPriorWaits * rate) / (overall_.expected[b] + kPriorWaits);
    overall_.estimate[b] = rate = std::clamp(rate, kLeastRate, 1.0F);
  }
  for (size_t i = 0; i < factors_.size(); ++i) {
    if (!factors_[i].active) continue;
    factors_[i].Fade(kept);
    const bool of_kind = i / Traits::kLevels % Traits::kFeatures == Traits::kConstant;
    FitFactors(factors_[i], of_kind ? kPriorUsesOfKind : kPriorUsesOfBand);
  }
}

// A band with few counts leans on its neighbours, then on the whole row, then on a factor of 1.
void ReuseModel::FitFactors(Row& row, float prior_uses) {
  ByBand seen_below;
  ByBand expected_below;
  float seen = 0;
  float expected = 0;
  float all_seen = kPriorUsesOfRow;
  float all_expected = kPriorUsesOfRow;
  for (int b = 0; b < kBands; ++b) {
    seen_below[b] = seen * kBorrowed;
    expected_below[b] = expected * kBorrowed;
    seen = seen_below[b] + row.seen[b];
    expected = expected_below[b] + row.expected[b];
    all_seen += row.seen[b];
    all_expected += row.expected[b];
  }
  const float prior_seen = prior_uses * all_seen / all_expected;
  seen = expected = 0;
  for (int b = kBands - 1; b >= 0; --b) {
    seen = seen * kBorrowed + row.seen[b];
    expected = expected * kBorrowed + row.expected[b];
    row.estimate[b] =
        (seen + seen_below[b] + prior_seen) / (expected + expected_below[b] + prior_uses);
  }
}

}  // namespace kvtier::internal
