#include "storage/valkey/tls.h"

namespace kvtier::internal {

absl::StatusOr<TlsStarter> LoadTls(const ValkeyStoreOptions& /*options*/) {
  return absl::UnimplementedError(
      "this build of kvtier has no TLS: it needs OpenSSL's libssl, and KVTIER_TLS on");
}

}  // namespace kvtier::internal
