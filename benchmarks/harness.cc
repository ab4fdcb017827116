#include "harness.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace kvtier::bench {
namespace {

Suite& ProgramSuite() {
  static Suite suite;
  return suite;
}

// SplitMix64, which fills gigabytes several times faster than the standard engines.
uint64_t NextRandom(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

}  // namespace

bool Target::MetBy(const Result& result) const {
  if (!result.conditions_met) return false;
  switch (kind) {
    case Kind::kRatioAtLeast:
      return result.baseline > 0 && result.value / result.baseline >= bound;
    case Kind::kRatioAtMost:
      return result.baseline > 0 && result.value / result.baseline <= bound;
    case Kind::kValueAtMost:
      return result.value <= bound;
    case Kind::kNone:
      break;
  }
  return true;
}

std::string Target::ToString() const {
  switch (kind) {
    case Kind::kRatioAtLeast:
      return absl::StrCat(">= ", bound);
    case Kind::kRatioAtMost:
      return absl::StrCat("<= ", bound);
    case Kind::kValueAtMost:
      return absl::StrCat("value <= ", bound);
    case Kind::kNone:
      break;
  }
  return "";
}

void Suite::Add(std::string name, Target target, Needs needs, std::function<Result(Context&)> run,
                std::string set_up) {
  const auto last = std::find_if(cases.rbegin(), cases.rend(), [&](const Case& other) {
    return !set_up.empty() && other.set_up == set_up;
  });
  cases.insert(last == cases.rend() ? cases.end() : last.base(),
               {std::move(name), target, needs, std::move(run), std::move(set_up)});
}

bool Register(void (*add_cases)(Suite&)) {
  add_cases(ProgramSuite());
  return true;
}

const Suite& RegisteredSuite() { return ProgramSuite(); }

std::pair<double, double> Compare(const Sampler& value, const Sampler& baseline, Rounds rounds) {
  std::vector<double> values;
  std::vector<double> baselines;
  for (int round = -rounds.warm_up; round < rounds.measured; ++round) {
    // The case runs last, so that its bytes are there to be checked afterwards.
    const double baseline_sample = baseline();
    const double value_sample = value();
    if (round < 0) continue;
    baselines.push_back(baseline_sample);
    values.push_back(value_sample);
  }
  return {Median(std::move(values)), Median(std::move(baselines))};
}

double Percentile(std::vector<double> samples, double fraction) {
  Require(!samples.empty(), "no samples were taken");
  const auto rank = samples.begin() + std::lround(fraction * (samples.size() - 1));
  std::nth_element(samples.begin(), rank, samples.end());
  return *rank;
}

double Seconds(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double DeviceSeconds(const Device& device, Stream stream, const std::function<void()>& queue) {
  const Event start = Must(device.Record(stream));
  queue();
  const Event end = Must(device.Record(stream));
  Must(end.Await());
  return absl::ToDoubleSeconds(Must(end.Since(start)));
}

void FillRandom(void* data, int64_t bytes, uint64_t seed) {
  auto* out = static_cast<std::byte*>(data);
  uint64_t state = NextRandom(seed);
  for (; bytes >= 8; bytes -= 8, out += 8) {
    const uint64_t bits = NextRandom(state);
    std::memcpy(out, &bits, 8);
  }
  const uint64_t bits = NextRandom(state);
  if (bytes > 0) std::memcpy(out, &bits, bytes);
}

}  // namespace kvtier::bench
