#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kvtier/store_report.h"
#include "kvtier/stores.h"

// The walks over a whole store that make a StoreReport.
namespace kvtier::internal {

enum class SurveyDepth { kHeaders, kPages };

// `options.bytes` is negative if unknown.
absl::StatusOr<StoreReport> Survey(const DiskStoreOptions& options, SurveyDepth depth);
absl::StatusOr<StoreReport> Survey(const ValkeyStoreOptions& options, SurveyDepth depth);

inline void AddDamage(StoreReport& report, std::string place, absl::string_view cause) {
  constexpr int64_t kMostListed = 1000;
  if (report.damaged++ < kMostListed)
    report.damage.push_back({std::move(place), std::string(cause)});
}

}  // namespace kvtier::internal
