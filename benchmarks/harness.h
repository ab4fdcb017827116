#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kvtier/device.h"

// What a file of benchmark cases needs. Such a file is listed in CMakeLists.txt and ends with
//
//   const bool copy_registered = Register([](Suite& suite) {
//     suite.Add("cpu/copy", RatioAtLeast(0.9), Needs::kNothing, [](Context& context) {
//       auto [ours, plain] = Compare(TimeOurs, TimePlain);
//       return Result{.value = 1 / ours, .baseline = 1 / plain, .unit = "GB/s"};
//     });
//   });
//
// Set-up belongs inside the case, so that it runs only if the filter selects the case.
namespace kvtier::bench {

struct Result {
  double value = 0;
  double baseline = 0;  // 0 if the case has none
  std::string unit;
  std::string note;            // shown beside the row
  bool conditions_met = true;  // false counts as a miss, whatever the figures
};

struct Target {
  enum class Kind { kNone, kRatioAtLeast, kRatioAtMost, kValueAtMost };
  Kind kind = Kind::kNone;
  double bound = 0;

  bool MetBy(const Result& result) const;
  std::string ToString() const;
};

// A ratio is value over baseline.
inline Target RatioAtLeast(double bound) { return {Target::Kind::kRatioAtLeast, bound}; }
inline Target RatioAtMost(double bound) { return {Target::Kind::kRatioAtMost, bound}; }
inline Target ValueAtMost(double bound) { return {Target::Kind::kValueAtMost, bound}; }

// Thrown by a case that cannot run here. Any other exception fails the case and the program.
struct Skip : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Fails the case, for example over wrong bytes.
inline void Require(bool condition, const char* complaint) {
  if (!condition) throw std::runtime_error(complaint);
}

class Context {
 public:
  explicit Context(Device device) : device_(std::move(device)) {}

  // The device that --device names.
  const Device& device() const { return device_; }

  // Costly set-up that neighbouring cases share: a T made from `args`, and kept until a case asks
  // for another key. A key must always stand for the same T.
  template <typename T, typename... Args>
  T& Shared(const std::string& key, Args&&... args) {
    if (shared_ == nullptr || key != shared_key_) {
      shared_.reset();
      shared_ = std::make_shared<T>(std::forward<Args>(args)...);
      shared_key_ = key;
    }
    return *static_cast<T*>(shared_.get());
  }

 private:
  Device device_;
  std::string shared_key_;
  std::shared_ptr<void> shared_;
};

enum class Needs { kNothing, kGpu };

struct Case {
  std::string name;
  Target target;
  Needs needs = Needs::kNothing;
  std::function<Result(Context&)> run;
  std::string set_up;
};

struct Suite {
  // Cases that name the same `set_up`, their key for Context::Shared, become neighbours.
  void Add(std::string name, Target target, Needs needs, std::function<Result(Context&)> run,
           std::string set_up = "");

  std::vector<Case> cases;
};

// Adds a file's cases to the program's suite. Neighbours aside, they run in the order in which they
// were added.
bool Register(void (*add_cases)(Suite&));
const Suite& RegisteredSuite();

// Runs once and returns what it measured.
using Sampler = std::function<double()>;

struct Rounds {
  int warm_up = 1;
  int measured = 7;
};

// Runs the two in turn, and returns the median of each.
std::pair<double, double> Compare(const Sampler& value, const Sampler& baseline,
                                  Rounds rounds = {});

// `fraction` is from 0 to 1, and `samples` is not empty.
double Percentile(std::vector<double> samples, double fraction);
inline double Median(std::vector<double> samples) { return Percentile(std::move(samples), 0.5); }

// The wall-clock time of `work`.
double Seconds(const std::function<void()>& work);
// The device's time for what `queue` puts on `stream`. Waits for it.
double DeviceSeconds(const Device& device, Stream stream, const std::function<void()>& queue);

// Fills host memory with bytes that depend only on `seed`.
void FillRandom(void* data, int64_t bytes, uint64_t seed);

}  // namespace kvtier::bench
