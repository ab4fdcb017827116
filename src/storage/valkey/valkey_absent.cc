#include "kvtier/stores.h"

namespace kvtier {

absl::StatusOr<std::shared_ptr<PageStore>> OpenValkeyStore(const ValkeyStoreOptions& /*options*/) {
  return absl::UnimplementedError("this build of kvtier has no Valkey store: it needs hiredis");
}

}  // namespace kvtier
