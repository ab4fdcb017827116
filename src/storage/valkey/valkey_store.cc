#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "kvtier/stores.h"
#include "storage/built_in_store.h"
#include "storage/valkey/valkey_claims.h"
#include "storage/valkey/valkey_exchange.h"
#include "storage/valkey/valkey_options.h"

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
  ValkeyStore(ValkeyStoreOptions options, ValkeyAccess access)
      : options_(std::move(options)),
        name_(StoreName(options_, access.seeds)),
        servers_(access.seeds, std::move(access.login), options_.timeout) {}

  // Finds what waiting will not cure.
  absl::Status Open() {
    for (ValkeyServers::Server* seed : servers_.seeds()) {
      absl::Status status = FetchMap(servers_, options_, seed);
      if (absl::IsUnauthenticated(status) || absl::IsFailedPrecondition(status)) return status;
      if (absl::IsUnimplemented(status) && servers_.seeds().size() > 1) {
        return NotOneCluster(status);
      }
      if (status.ok()) break;
    }
    return absl::OkStatus();
  }

  std::string name() const override { return name_; }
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
  const std::string name_;
  ValkeyServers servers_;
  ValkeyClaims claims_{servers_, options_};
};

}  // namespace
}  // namespace internal

absl::StatusOr<std::shared_ptr<PageStore>> OpenValkeyStore(const ValkeyStoreOptions& options) {
  KVTIER_ASSIGN_OR_RETURN(internal::ValkeyAccess access, internal::LoadAccess(options));
  auto store = std::make_shared<internal::ValkeyStore>(options, std::move(access));
  KVTIER_RETURN_IF_ERROR(store->Open());
  return store;
}

}  // namespace kvtier
