#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/log.h"
#include "core/status.h"
#include "storage/survey.h"
#include "storage/valkey/valkey_exchange.h"
#include "storage/valkey/valkey_options.h"

namespace kvtier::internal {
namespace {

using Server = ValkeyServers::Server;

// The number after `label` at the start of a line of INFO's reply.
std::optional<int64_t> FieldOf(absl::string_view info, absl::string_view label) {
  for (absl::string_view line : absl::StrSplit(info, '\n')) {
    int64_t value = 0;
    if (absl::ConsumePrefix(&line, label) && absl::SimpleAtoi(line, &value)) return value;
  }
  return std::nullopt;
}

Login WithoutTouching(Login login) {
  login.no_touch = true;
  return login;
}

class ValkeySurvey {
 public:
  ValkeySurvey(const ValkeyStoreOptions& options, const ValkeyAccess& access, SurveyDepth depth)
      : options_(options),
        depth_(depth),
        listers_(access.seeds, access.login, options.timeout),
        readers_(access.seeds, WithoutTouching(access.login), options.timeout),
        report_{.name = StoreName(options, access.seeds),
                .kind = "valkey",
                .format_version = kFormatVersion} {}

  absl::StatusOr<StoreReport> Run() && {
    KVTIER_RETURN_IF_ERROR(FindServers());
    const std::vector<Server*> primaries = listers_.Primaries();
    for (Server* server : primaries) KVTIER_RETURN_IF_ERROR(AddServer(server));
    AddMemory(primaries);
    return std::move(report_);
  }

 private:
  absl::Status FindServers() {
    absl::Status status;
    for (Server* seed : listers_.seeds()) {
      status = FetchMap(listers_, options_, seed);
      if (status.ok()) break;
      // An operator may have renamed CLUSTER away.
      if (absl::IsUnimplemented(status) || absl::StrContains(status.message(), "unknown command")) {
        return listers_.seeds().size() == 1 ? absl::OkStatus() : NotOneCluster(status);
      }
    }
    return status;
  }

  absl::Status Ask(Server* server, const Command& command,
                   absl::FunctionRef<absl::Status(const Reply&)> take) {
    const ValkeyBatch batch{.optional = true,
                            .items = {{server}},
                            .command = [&](size_t) { return command; },
                            .result = [&](size_t, const Reply& reply) { return take(reply); }};
    return RunBatch(listers_, options_, batch, absl::InfiniteFuture()).front();
  }

  // Both stay unknown if a server does not tell, and the capacity if one has no limit.
  void AddMemory(const std::vector<Server*>& primaries) {
    int64_t used = 0;
    int64_t capacity = 0;
    bool is_limited = true;
    for (Server* server : primaries) {
      const absl::Status status =
          Ask(server, Command::Of({"INFO", "memory"}), [&](const Reply& reply) {
            const std::optional<int64_t> bytes = FieldOf(TextOf(reply.value), "used_memory:");
            const int64_t limit = FieldOf(TextOf(reply.value), "maxmemory:").value_or(0);
            used += bytes.value_or(0);
            capacity += limit;
            is_limited &= limit > 0;
            return bytes ? absl::OkStatus() : absl::UnavailableError("INFO has no used_memory");
          });
      if (status.ok()) continue;
      Log(LogLevel::kWarning, absl::StrCat("the store's memory is unknown: ", status.message()));
      return;
    }
    report_.used_bytes = used;
    if (is_limited) report_.capacity_bytes = capacity;
  }

  absl::Status AddServer(Server* server) {
    const std::string pattern =
        absl::StrReplaceAll(options_.prefix,
                            {{"\\", "\\\\"}, {"*", "\\*"}, {"?", "\\?"}, {"[", "\\["}}) +
        "*";
    bool is_first = true;
    std::string cursor = "0";
    do {
      std::vector<std::string> names;
      const absl::Status listed =
          Ask(server, Command::Of({"SCAN", cursor, "MATCH", pattern, "COUNT", "1000"}),
              [&](const Reply& reply) { return TakeListing(reply, cursor, names); });
      if (!listed.ok()) {
        return {listed.code(), absl::StrCat("cannot list the keys with SCAN (behind a proxy, name "
                                            "each server in turn): ",
                                            listed.message())};
      }
      if (!names.empty() && std::exchange(is_first, false)) WarnIfReadsAreUses(server);
      KVTIER_RETURN_IF_ERROR(AddValues(names));
    } while (cursor != "0");
    return absl::OkStatus();
  }

  // SCAN answers [next cursor, [name...]], and may give a name more than once.
  absl::Status TakeListing(const Reply& reply, std::string& cursor,
                           std::vector<std::string>& names) {
    KVTIER_RETURN_IF_ERROR(Expect(reply, REDIS_REPLY_ARRAY));
    if (reply.value.elements != 2) return absl::UnavailableError("the reply is no listing");
    const redisReply& list = *reply.value.element[1];
    KVTIER_RETURN_IF_ERROR(Expect({*reply.value.element[0]}, REDIS_REPLY_STRING));
    KVTIER_RETURN_IF_ERROR(Expect({list}, REDIS_REPLY_ARRAY));
    cursor = std::string(TextOf(*reply.value.element[0]));
    for (const redisReply* element : absl::MakeSpan(list.element, list.elements)) {
      std::string name(TextOf(*element));
      if (IsPageName(name) && seen_.insert(Checksum(AsBytes(name))).second) {
        names.push_back(std::move(name));
      }
    }
    return absl::OkStatus();
  }

  // Claims, and most names under a longer prefix, are not.
  bool IsPageName(absl::string_view name) const {
    return absl::ConsumePrefix(&name, options_.prefix) && !name.empty() && name.size() % 2 == 0 &&
           name.size() <= 2 * PageStore::kMaxKeyBytes &&
           name.find_first_not_of("0123456789abcdef") == absl::string_view::npos;
  }

  void WarnIfReadsAreUses(Server* server) {
    const auto accept = [](const Reply& /*reply*/) { return absl::OkStatus(); };
    if (Ask(server, Command::Of({"CLIENT", "NO-TOUCH", "ON"}), accept).ok()) return;
    Log(LogLevel::kWarning,
        absl::StrCat("server ", server->address().ToString(),
                     " refuses CLIENT NO-TOUCH (Valkey and Redis have it from 7.2), so these reads "
                     "count as uses in its order of eviction"));
  }

  // The headers come first in any case: they say how much each GET will bring.
  absl::Status AddValues(const std::vector<std::string>& names) {
    ValkeyBatch batch{.reads = true};
    for (const std::string& name : names) batch.items.push_back({readers_.OwnerOf(HashSlot(name))});
    batch.command = [&](size_t i) {
      return Command::Of({"GETRANGE", names[i], "0", absl::StrCat(kRecordHeaderBytes - 1)});
    };
    if (depth_ == SurveyDepth::kPages) {
      batch.result = [&](size_t i, const Reply& reply) {
        const absl::StatusOr<RecordHeader> header = DecodeHeader(BytesOf(reply));
        if (header.ok()) batch.items[i].bytes = header->page_bytes;
        return absl::OkStatus();
      };
      RunBatch(readers_, options_, batch,
               absl::InfiniteFuture());  // What fails, fails again below.
      batch.command = [&](size_t i) { return Command::Of({"GET", names[i]}); };
    }
    batch.result = [&](size_t i, const Reply& reply) {
      // For a name that has gone meanwhile, GET gives nil and GETRANGE the empty text.
      if (reply.value.type == REDIS_REPLY_NIL) return absl::OkStatus();
      KVTIER_RETURN_IF_ERROR(Expect(reply, REDIS_REPLY_STRING));
      if (reply.value.len > 0 || depth_ == SurveyDepth::kPages) AddValue(names[i], BytesOf(reply));
      return absl::OkStatus();
    };
    for (const absl::Status& status : RunBatch(readers_, options_, batch, absl::InfiniteFuture())) {
      if (!absl::IsNotFound(status)) KVTIER_RETURN_IF_ERROR(status);
      report_.foreign_values += !status.ok();  // It is no string.
    }
    return absl::OkStatus();
  }

  void AddValue(const std::string& name, Bytes value) {
    const absl::StatusOr<RecordHeader> header = DecodeHeader(value);
    absl::Status status = header.status();
    if (absl::IsUnimplemented(status)) {
      ++report_.foreign_values;
      return;
    }
    if (status.ok()) {
      const std::string hex = absl::BytesToHexString(header->key);
      if (!name.ends_with(hex)) {
        status = absl::DataLossError("the record is another key's");
      } else if (name.size() != options_.prefix.size() + hex.size()) {
        return;  // It is of a store whose prefix differs from this one by hex digits.
      } else if (depth_ == SurveyDepth::kPages) {
        status = CheckRecord(value, value.subspan(kRecordHeaderBytes), header->key);
      }
    }
    if (status.ok()) {
      ++report_.pages[header->page_bytes];
    } else {
      AddDamage(report_, name, status.message());
    }
  }

  static Bytes BytesOf(const Reply& reply) { return AsBytes({reply.value.str, reply.value.len}); }

  const ValkeyStoreOptions& options_;
  const SurveyDepth depth_;
  // Apart, since a proxy would hang up on the readers' login before it could be recognised.
  ValkeyServers listers_;
  ValkeyServers readers_;
  absl::flat_hash_set<uint64_t> seen_;  // Checksums of names.
  StoreReport report_;
};

}  // namespace

absl::StatusOr<StoreReport> Survey(const ValkeyStoreOptions& options, SurveyDepth depth) {
  KVTIER_ASSIGN_OR_RETURN(const ValkeyAccess access, LoadAccess(options));
  if (options.expiry != absl::InfiniteDuration()) {
    Log(LogLevel::kWarning, "the store is only read, so its expiry has no effect");
  }
  return ValkeySurvey(options, access, depth).Run();
}

}  // namespace kvtier::internal
