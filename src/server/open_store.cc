#include "core/status.h"
#include "kvtier/stores.h"
#include "server/client/server_store.h"
#include "storage/store_url.h"

namespace kvtier {

absl::StatusOr<std::shared_ptr<PageStore>> OpenStore(std::string_view url) {
  KVTIER_ASSIGN_OR_RETURN(const internal::StoreOptions options, internal::ParseStoreUrl(url));
  if (const auto* server = std::get_if<internal::ServerStoreOptions>(&options)) {
    return internal::OpenServerStore(server->socket);
  }
  return internal::OpenDiskOrValkey(options);
}

}  // namespace kvtier
