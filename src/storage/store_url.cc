#include "storage/store_url.h"

#include <algorithm>
#include <charconv>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/status.h"
#include "kvtier/units.h"

// In a malformed URL any part may be a password, so the messages here repeat only options' names.
namespace kvtier {
namespace {

using internal::InvalidArgument;
using internal::StoreOptions;
using Pair = std::pair<absl::string_view, absl::string_view>;

Pair SplitAtFirst(absl::string_view text, char separator) {
  return absl::StrSplit(text, absl::MaxSplits(separator, 1));
}

absl::StatusOr<std::string> PercentDecode(absl::string_view text) {
  std::string out;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      out += text[i];
      continue;
    }
    const absl::string_view digits = text.substr(i + 1, 2);
    const char* const end = digits.data() + digits.size();
    unsigned char byte = 0;
    if (digits.size() != 2 || std::from_chars(digits.data(), end, byte, 16).ptr != end) {
      return InvalidArgument("a % in a store's URL needs two hex digits; write % itself as %25");
    }
    out += static_cast<char>(byte);
    i += 2;
  }
  return out;
}

// The message of each one's error reads on from "the option ... is ".
absl::Status Parse(const std::string& text, std::string& value) {
  value = text;
  return absl::OkStatus();
}

// A text whose absence has a meaning, which an unset variable in a script must not bring about.
struct NotEmpty {
  std::string& value;
};

absl::Status Parse(const std::string& text, NotEmpty target) {
  target.value = text;
  return text.empty() ? InvalidArgument("empty") : absl::OkStatus();
}

absl::Status Parse(const std::string& text, bool& value) {
  return absl::SimpleAtob(text, &value) ? absl::OkStatus() : InvalidArgument("not true or false");
}

absl::Status Parse(const std::string& text, int& value) {
  return absl::SimpleAtoi(text, &value) ? absl::OkStatus() : InvalidArgument("not a whole number");
}

absl::Status Parse(const std::string& text, absl::Duration& value) {
  KVTIER_ASSIGN_OR_RETURN(value, ParseDuration(text));
  return absl::OkStatus();
}

absl::Status Parse(const std::string& text, int64_t& bytes) {
  KVTIER_ASSIGN_OR_RETURN(bytes, ParseBytes(text));
  return absl::OkStatus();
}

// The options after the question mark.
class Query {
 public:
  explicit Query(absl::string_view text) {
    for (const absl::string_view item : absl::StrSplit(text, '&', absl::SkipEmpty())) {
      if (!values_.insert(SplitAtFirst(item, '=')).second) {
        status_.Update(InvalidArgument("a store's URL gives an option twice"));
      }
    }
  }

  // Leaves `value` alone if the option is absent.
  template <typename T>
  void Take(absl::string_view name, T&& value) {
    known_.push_back(name);
    const auto option = values_.extract(name);
    if (option.empty()) return;
    const absl::StatusOr<std::string> text = PercentDecode(option.mapped());
    status_.Update(text.status());
    if (!text.ok()) return;
    if (const absl::Status read = Parse(*text, value); !read.ok()) {
      status_.Update(InvalidArgument("the option ", name, " in a store's URL is ", read.message()));
    }
  }

  absl::Status Finish() const {
    if (!status_.ok() || values_.empty()) return status_;
    // Anything but a name with a value may be a misplaced password.
    const auto& [name, value] = *values_.begin();
    const bool is_name = !name.empty() && !value.empty() && std::ranges::all_of(name, [](char c) {
      return absl::ascii_isalpha(c) || c == '_' || c == '-';
    });
    return InvalidArgument("a store's URL has an unknown option",
                           is_name ? absl::StrCat(", ", name) : "", "; this kind of store takes ",
                           absl::StrJoin(known_, ", "));
  }

 private:
  std::map<absl::string_view, absl::string_view> values_;
  std::vector<absl::string_view> known_;
  absl::Status status_;
};

absl::StatusOr<StoreOptions> ParseFileUrl(absl::string_view rest) {
  const auto [path, query_text] = SplitAtFirst(rest, '?');
  if (!absl::StartsWith(path, "/")) {
    return InvalidArgument("a file URL needs an absolute path, as in file:///DIR?size=20GiB");
  }
  DiskStoreOptions options{.bytes = -1};
  KVTIER_ASSIGN_OR_RETURN(options.directory, PercentDecode(path));
  Query query(query_text);
  query.Take("size", options.bytes);
  query.Take("direct_io", options.direct_io);
  query.Take("io_uring", options.io_uring);
  query.Take("read_only", options.read_only);
  KVTIER_RETURN_IF_ERROR(query.Finish());
  return options;
}

absl::StatusOr<StoreOptions> ParseServerUrl(absl::string_view rest) {
  if (!absl::StartsWith(rest, "/") || absl::StrContains(rest, '?')) {
    return InvalidArgument(
        "a kvtier URL needs a socket's absolute path and takes no option, as in "
        "kvtier:///run/kvtier.sock");
  }
  KVTIER_ASSIGN_OR_RETURN(std::string socket, PercentDecode(rest));
  return internal::ServerStoreOptions{std::move(socket)};
}

absl::StatusOr<StoreOptions> ParseValkeyUrl(absl::string_view rest, bool tls) {
  ValkeyStoreOptions options{.tls = tls};
  bool has_user_alone = false;
  if (const size_t at = rest.rfind('@'); at != absl::string_view::npos) {
    const absl::string_view login = rest.substr(0, at);
    if (login.find_first_of("/?") != absl::string_view::npos) {
      return InvalidArgument(
          "a store's URL is ambiguous: write / and ? in a user or password as %2F and %3F, and @ "
          "in an option as %40");
    }
    has_user_alone = !absl::StrContains(login, ':');
    const auto [user, password] = SplitAtFirst(login, ':');
    KVTIER_ASSIGN_OR_RETURN(options.user, PercentDecode(user));
    KVTIER_ASSIGN_OR_RETURN(options.password, PercentDecode(password));
    rest.remove_prefix(at + 1);
  }
  const auto [location, query_text] = SplitAtFirst(rest, '?');
  const auto [servers, database] = SplitAtFirst(location, '/');
  options.servers = absl::StrSplit(servers, ',');
  if (!database.empty() && !absl::SimpleAtoi(database, &options.database)) {
    return InvalidArgument("the path in a redis URL must be a database's number");
  }
  Query query(query_text);
  query.Take("prefix", options.prefix);
  query.Take("expiry", options.expiry);
  query.Take("connections", options.connections);
  query.Take("timeout", options.timeout);
  query.Take("password_file", NotEmpty{options.password_file});
  query.Take("password_env", NotEmpty{options.password_env});
  query.Take("ca_file", NotEmpty{options.ca_file});
  query.Take("cert_file", NotEmpty{options.cert_file});
  query.Take("key_file", NotEmpty{options.key_file});
  query.Take("server_name", NotEmpty{options.server_name});
  KVTIER_RETURN_IF_ERROR(query.Finish());
  if (has_user_alone && options.password_file.empty() && options.password_env.empty()) {
    return InvalidArgument(
        "a store's URL needs user:password@ or :password@ before the host, or user@ with "
        "password_file or password_env");
  }
  return options;
}

}  // namespace

absl::StatusOr<StoreOptions> internal::ParseStoreUrl(std::string_view url) {
  absl::string_view rest(url.data(), url.size());
  if (absl::ConsumePrefix(&rest, "file://")) return ParseFileUrl(rest);
  if (absl::ConsumePrefix(&rest, "kvtier://")) return ParseServerUrl(rest);
  if (absl::ConsumePrefix(&rest, "redis://") || absl::ConsumePrefix(&rest, "valkey://")) {
    return ParseValkeyUrl(rest, /*tls=*/false);
  }
  if (absl::ConsumePrefix(&rest, "rediss://") || absl::ConsumePrefix(&rest, "valkeys://")) {
    return ParseValkeyUrl(rest, /*tls=*/true);
  }
  return InvalidArgument(
      "a store's URL must start with file://, redis://, valkey://, rediss://, valkeys:// or "
      "kvtier://");
}

absl::StatusOr<std::shared_ptr<PageStore>> internal::OpenDiskOrValkey(StoreOptions options) {
  if (std::holds_alternative<ServerStoreOptions>(options)) {
    return InvalidArgument("a server's store must be a disk or Valkey, and not another server");
  }
  auto* disk = std::get_if<DiskStoreOptions>(&options);
  if (disk == nullptr) return OpenValkeyStore(std::get<ValkeyStoreOptions>(options));
  if (disk->bytes < 0 && disk->read_only) disk->bytes = 0;
  if (disk->bytes < 0) {
    return InvalidArgument("a file URL needs a size, as in file:///DIR?size=20GiB");
  }
  return OpenDiskStore(*disk);
}

}  // namespace kvtier
