#include "kvtier/stores.h"
#include "storage/survey.h"

namespace kvtier {
namespace {

absl::Status NoValkey() {
  return absl::UnimplementedError("this build of kvtier has no Valkey store: it needs hiredis");
}

}  // namespace

absl::StatusOr<std::shared_ptr<PageStore>> OpenValkeyStore(const ValkeyStoreOptions& /*options*/) {
  return NoValkey();
}

absl::StatusOr<StoreReport> internal::Survey(const ValkeyStoreOptions& /*options*/,
                                             SurveyDepth /*depth*/) {
  return NoValkey();
}

}  // namespace kvtier
