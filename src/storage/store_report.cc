#include "kvtier/store_report.h"

#include "core/status.h"
#include "storage/store_url.h"
#include "storage/survey.h"

namespace kvtier {
namespace {

using internal::SurveyDepth;

absl::StatusOr<StoreReport> SurveyUrl(std::string_view url, SurveyDepth depth) {
  KVTIER_ASSIGN_OR_RETURN(const internal::StoreOptions options, internal::ParseStoreUrl(url));
  if (const auto* disk = std::get_if<DiskStoreOptions>(&options))
    return internal::Survey(*disk, depth);
  if (const auto* valkey = std::get_if<ValkeyStoreOptions>(&options))
    return internal::Survey(*valkey, depth);
  return internal::InvalidArgument(
      "a kvtier:// URL names a server, not a disk or Valkey: use kvtier status --socket PATH");
}

}  // namespace

absl::StatusOr<StoreReport> InspectStore(std::string_view url) {
  return SurveyUrl(url, SurveyDepth::kHeaders);
}

absl::StatusOr<StoreReport> VerifyStore(std::string_view url) {
  return SurveyUrl(url, SurveyDepth::kPages);
}

}  // namespace kvtier
