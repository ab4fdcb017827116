#include "storage/valkey/valkey_options.h"

#include "core/status.h"

namespace kvtier::internal {
namespace {

absl::Status CheckDuration(absl::string_view name, absl::Duration value, absl::Duration longest) {
  if (value >= absl::Milliseconds(1) && value <= longest) return absl::OkStatus();
  return InvalidArgument(name, " is ", absl::FormatDuration(value), "; it must be from 1ms to ",
                         absl::FormatDuration(longest));
}

absl::Status CheckLoginOptions(const ValkeyStoreOptions& options) {
  struct Text {
    const char* name;
    const std::string& value;
    bool needs_tls;
  };
  for (const Text& text :
       {Text{"password_file", options.password_file, false},
        Text{"password_env", options.password_env, false}, Text{"ca_file", options.ca_file, true},
        Text{"cert_file", options.cert_file, true}, Text{"key_file", options.key_file, true},
        Text{"server_name", options.server_name, true}}) {
    if (text.value.find('\0') != std::string::npos) return InvalidArgument(text.name, " has a NUL");
    if (text.needs_tls && !options.tls && !text.value.empty()) {
      return InvalidArgument(text.name, " needs TLS: use rediss://, or set tls");
    }
  }
  if (!options.key_file.empty() && options.cert_file.empty()) {
    return InvalidArgument("key_file needs a cert_file");
  }
  return CheckRange("the length of server_name", options.server_name.size(), 0, 255);
}

absl::Status CheckOptions(const ValkeyStoreOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckLoginOptions(options));
  KVTIER_RETURN_IF_ERROR(CheckRange("the number of servers", options.servers.size(), 1, 1000));
  KVTIER_RETURN_IF_ERROR(CheckRange("database", options.database, 0, INT32_MAX));
  KVTIER_RETURN_IF_ERROR(CheckRange("the length of prefix", options.prefix.size(), 0, 1024));
  KVTIER_RETURN_IF_ERROR(CheckRange("connections", options.connections, 1, 64));
  if (options.expiry != absl::InfiniteDuration()) {
    KVTIER_RETURN_IF_ERROR(CheckDuration("expiry", options.expiry, absl::Hours(1'000'000)));
  }
  return CheckDuration("timeout", options.timeout, absl::Hours(1));
}

}  // namespace

absl::StatusOr<ValkeyAccess> LoadAccess(const ValkeyStoreOptions& options) {
  KVTIER_RETURN_IF_ERROR(CheckOptions(options));
  ValkeyAccess access;
  for (const std::string& server : options.servers) {
    KVTIER_ASSIGN_OR_RETURN(access.seeds.emplace_back(), ServerAddress::Parse(server));
  }
  KVTIER_ASSIGN_OR_RETURN(access.login, Login::Load(options));
  return access;
}

std::string StoreName(const ValkeyStoreOptions& options, const std::vector<ServerAddress>& seeds) {
  std::string name = options.tls ? "rediss://" : "redis://";
  for (const ServerAddress& seed : seeds) absl::StrAppend(&name, seed.ToString(), ",");
  name.pop_back();
  if (options.database != 0) absl::StrAppend(&name, "/", options.database);
  return name;
}

absl::Status NotOneCluster(const absl::Status& answer) {
  return absl::FailedPreconditionError(
      absl::StrCat("several servers must be nodes of one cluster, but ", answer.message()));
}

}  // namespace kvtier::internal
