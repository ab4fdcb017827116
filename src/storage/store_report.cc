#include "kvtier/store_report.h"

#include "core/status.h"
#include "storage/store_url.h"
#include "storage/survey.h"

namespace kvtier {
namespace {

using internal::SurveyDepth;

absl::StatusOr<StoreReport> SurveyUrl(std::string_view url, SurveyDepth depth) {
  if (url.starts_with("kvtier://")) {
    return internal::InvalidArgument(
        "a kvtier:// URL names a server, not a disk or Valkey: use kvtier status --socket PATH");
  }
  KVTIER_ASSIGN_OR_RETURN(const internal::StoreOptions options, internal::ParseStoreUrl(url));
  return std::visit([&](const auto& kind) { return internal::Survey(kind, depth); }, options);
}

}  // namespace

absl::StatusOr<StoreReport> InspectStore(std::string_view url) {
  return SurveyUrl(url, SurveyDepth::kHeaders);
}

absl::StatusOr<StoreReport> VerifyStore(std::string_view url) {
  return SurveyUrl(url, SurveyDepth::kPages);
}

}  // namespace kvtier
