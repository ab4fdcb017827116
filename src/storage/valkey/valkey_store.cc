#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "kvtier/stores.h"
#include "storage/built_in_store.h"
#include "storage/valkey/valkey_claims.h"
#include "storage/valkey/valkey_exchange.h"

namespace kvtier {
namespace internal {
namespace {

// A server hangs up on a longer value, unless it was configured otherwise.
constexpr int64_t kMaxValueBytes = 512 * kMiB;

// Every write has a header of its own, so this cannot delete a replacement.
constexpr char kDeleteIfHeaderIs[] =
    "if redis.call('GETRANGE', KEYS[1], 0, 127) == ARGV[1] then redis.call('DEL', KEYS[1]) end "
    "return 0";

class ValkeyStore final : public BuiltInStore {
 public:
  ValkeyStore(ValkeyStoreOptions options, const std::vector<ServerAddress>& seeds, Login login)
      : options_(std::move(options)), servers_(seeds, std::move(login), options_.timeout) {}

  // Finds what waiting will not cure.
  absl::Status Open() {
    for (ValkeyServers::Server* seed : servers_.seeds()) {
      absl::Status status = FetchMap(servers_, options_, seed);
      if (absl::IsUnauthenticated(status) || absl::IsFailedPrecondition(status)) return status;
      if (absl::IsUnimplemented(status) && servers_.seeds().size() > 1) {
        return absl::FailedPreconditionError(
            absl::StrCat("several servers must be nodes of one cluster, but ", status.message()));
      }
      if (status.ok()) break;
    }
    return absl::OkStatus();
  }

  std::string name() const override {
    std::string name = options_.tls ? "rediss://" : "redis://";
    for (const ValkeyServers::Server* seed : servers_.seeds()) {
      absl::StrAppend(&name, seed->address().ToString(), ",");
    }
    name.pop_back();
    if (options_.database != 0) absl::StrAppend(&name, "/", options_.database);
    return name;
  }

  bool read_only() const override { return false; }

  std::vector<absl::Status> Claim(absl::Span<const std::string_view> keys, absl::Duration lease,
                                  absl::Time deadline) override {
    if (claims_.is_paused() || absl::Now() >= deadline) return Contains(keys, deadline);
    std::vector<absl::Status> results = claims_.Claim(NamesOf(keys), lease, deadline);

    // Where the script failed, a plain look-up tells a refusal from a server that is unwell.
    const auto is_answer = [](const absl::Status& status) {
      return status.ok() || absl::IsNotFound(status) || absl::IsAborted(status);
    };
    std::vector<size_t> places;
    std::vector<std::string_view> unanswered;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (is_answer(results[i])) continue;
      places.push_back(i);
      unanswered.push_back(keys[i]);
    }
    const std::vector<absl::Status> answers = Contains(unanswered, deadline);
    if (std::ranges::any_of(answers, is_answer) &&
        std::ranges::none_of(results, absl::IsNotFound)) {
      claims_.Pause(results[places[0]]);
    }
    for (size_t i = 0; i < places.size(); ++i) results[places[i]] = answers[i];
    return results;
  }

  void Unclaim(absl::Span<const std::string_view> keys, absl::Time deadline) override {
    if (absl::Now() < deadline) claims_.Unclaim(NamesOf(keys), deadline);
  }

 private:
  std::string NameOf(std::string_view key) const {
    return options_.prefix + absl::BytesToHexString({key.data(), key.size()});
  }

  std::vector<std::string> NamesOf(absl::Span<const std::string_view> keys) const {
    std::vector<std::string> names;
    for (const std::string_view key : keys) names.push_back(NameOf(key));
    return names;
  }

  ValkeyBatch::Item ItemFor(std::string_view key, int64_t bytes) {
    return {servers_.OwnerOf(HashSlot(NameOf(key))), bytes};
  }

  void Run(const ValkeyBatch& batch, absl::Time deadline, absl::Span<absl::Status> results) {
    std::ranges::move(RunBatch(servers_, options_, batch, deadline), results.begin());
  }

  // Runs a command that says whether it found its key.
  void RunOnKeys(const char* verb, const absl::Status& if_absent,
                 absl::Span<const std::string_view> keys, absl::Time deadline,
                 absl::Span<absl::Status> results) {
    ValkeyBatch batch;
    for (const std::string_view key : keys) batch.items.push_back(ItemFor(key, 0));
    batch.command = [&](size_t i) { return Command::Of({verb, NameOf(keys[i])}); };
    batch.result = [&](size_t /*item*/, const Reply& reply) {
      KVTIER_RETURN_IF_ERROR(Expect(reply, REDIS_REPLY_INTEGER));
      return reply.value.integer > 0 ? absl::OkStatus() : if_absent;
    };
    Run(batch, deadline, results);
  }

  void DoContains(absl::Span<const std::string_view> keys, absl::Time deadline,
                  absl::Span<absl::Status> results) override {
    // Unlike EXISTS, this counts as a use when the server evicts.
    RunOnKeys("TOUCH", AbsentPage(), keys, deadline, results);
  }

  void DoErase(absl::Span<const std::string_view> keys, absl::Time deadline,
               absl::Span<absl::Status> results) override {
    RunOnKeys("DEL", absl::OkStatus(), keys, deadline, results);
  }

  struct Damaged {
    std::string_view key;
    std::string header;
  };

  void DoGet(absl::Span<const Read> reads, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    std::vector<Damaged> damaged;
    ValkeyBatch batch{.reads = true};
    for (const Read& read : reads) batch.items.push_back(ItemFor(read.key, read.page.size()));
    batch.command = [&](size_t i) {
      Command get = Command::Of({"GET", NameOf(reads[i].key)});
      get.landing = reads[i].page;
      return get;
    };
    batch.result = [&](size_t i, const Reply& reply) {
      if (reply.value.type == REDIS_REPLY_NIL) return AbsentPage();
      KVTIER_RETURN_IF_ERROR(Expect(reply, REDIS_REPLY_STRING));
      const std::string_view value(reply.value.str, reply.value.len);
      const std::string_view header = value.substr(0, kRecordHeaderBytes);
      const Bytes page = reply.landed ? reads[i].page : AsBytes(value.substr(header.size()));
      const absl::Status status = CheckRecord(AsBytes(header), page, reads[i].key);
      // A later release's record is a miss here, and stays for those that can read it.
      if (absl::IsUnimplemented(status)) return absl::NotFoundError(status.message());
      if (!status.ok()) {
        damaged.push_back({reads[i].key, std::string(header)});
        return DamagedPage();
      }
      return reply.landed ? absl::OkStatus() : PageOfOtherSize(page.size(), reads[i].page.size());
    };
    Run(batch, deadline, results);
    if (!damaged.empty()) Discard(damaged, deadline);
  }

  // Left in place, a damaged value would go on passing for a page in Contains.
  void Discard(const std::vector<Damaged>& damaged, absl::Time deadline) {
    Log(LogLevel::kWarning, absl::StrCat("found ", damaged.size(), " damaged values, among them ",
                                         NameOf(damaged[0].key)));
    ValkeyBatch batch{.optional = true};
    for (const Damaged& value : damaged) batch.items.push_back(ItemFor(value.key, 0));
    batch.command = [&](size_t i) {
      return Command::Of(
          {"EVAL", kDeleteIfHeaderIs, "1", NameOf(damaged[i].key), damaged[i].header});
    };
    batch.result = [](size_t /*item*/, const Reply& /*reply*/) { return absl::OkStatus(); };
    RunBatch(servers_, options_, batch, deadline);
  }

  void DoPut(absl::Span<const Write> writes, absl::Time deadline,
             absl::Span<absl::Status> results) override {
    ValkeyBatch batch;
    for (const Write& write : writes) {
      const absl::Status fits = CheckRange("the length of a page for Valkey", write.page.size(), 1,
                                           kMaxValueBytes - kRecordHeaderBytes);
      if (!fits.ok()) {
        std::fill(results.begin(), results.end(), fits);
        return;
      }
      batch.items.push_back(ItemFor(write.key, write.page.size()));
    }
    batch.command = [&](size_t i) {
      const Bytes page = writes[i].page;
      const EncodedHeader header =
          EncodeHeader({.key = std::string(writes[i].key),
                        .page_bytes = static_cast<int64_t>(page.size()),
                        .page_checksum = Checksum(page),
                        .stamp = absl::GetCurrentTimeNanos() % kStampLimit});
      return Command::Set(NameOf(writes[i].key), header, page, options_.expiry);
    };
    batch.result = [](size_t /*item*/, const Reply& reply) {
      return Expect(reply, REDIS_REPLY_STATUS);
    };
    Run(batch, deadline, results);
  }

  const ValkeyStoreOptions options_;
  ValkeyServers servers_;
  ValkeyClaims claims_{servers_, options_};
};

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
}  // namespace internal

absl::StatusOr<std::shared_ptr<PageStore>> OpenValkeyStore(const ValkeyStoreOptions& options) {
  KVTIER_RETURN_IF_ERROR(internal::CheckOptions(options));
  std::vector<internal::ServerAddress> seeds;
  for (const std::string& server : options.servers) {
    KVTIER_ASSIGN_OR_RETURN(seeds.emplace_back(), internal::ServerAddress::Parse(server));
  }
  KVTIER_ASSIGN_OR_RETURN(internal::Login login, internal::Login::Load(options));
  auto store = std::make_shared<internal::ValkeyStore>(options, seeds, std::move(login));
  KVTIER_RETURN_IF_ERROR(store->Open());
  return store;
}

}  // namespace kvtier
