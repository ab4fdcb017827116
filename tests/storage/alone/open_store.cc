// OpenStore without the server, which these tests do not build.
#include "core/status.h"
#include "storage/store_url.h"

absl::StatusOr<std::shared_ptr<kvtier::PageStore>> kvtier::OpenStore(std::string_view url) {
  KVTIER_ASSIGN_OR_RETURN(const internal::StoreOptions options, internal::ParseStoreUrl(url));
  return internal::OpenDiskOrValkey(options);
}
