#include "storage/valkey/valkey_servers.h"

#include <boost/crc.hpp>

#include <algorithm>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "core/log.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

constexpr SteadyClock::duration kFirstBackOff = std::chrono::milliseconds(50);
constexpr SteadyClock::duration kLongestBackOff = std::chrono::seconds(2);
constexpr SteadyClock::duration kMapInterval = std::chrono::milliseconds(100);
// So that an address that stays a replica's does not cost a connection for each write.
constexpr SteadyClock::duration kRetireInterval = std::chrono::milliseconds(500);

// A node that lacks the host name that it should announce says this.
constexpr absl::string_view kUnknownHost = "?";

absl::Span<redisReply* const> ElementsOf(const redisReply& reply) {
  if (reply.type != REDIS_REPLY_ARRAY) return {};
  return {reply.element, reply.elements};
}

bool IsInteger(const redisReply& reply, int64_t low, int64_t high) {
  return reply.type == REDIS_REPLY_INTEGER && reply.integer >= low && reply.integer <= high;
}

absl::Status Named(const ServerAddress& address, const absl::Status& failure) {
  return {failure.code(), absl::StrCat("server ", address.ToString(), ": ", failure.message())};
}

}  // namespace

absl::string_view HashedPart(absl::string_view name) {
  const size_t open = name.find('{');
  const size_t close = name.find('}', open);
  if (close == absl::string_view::npos || close == open + 1) return name;
  return name.substr(open + 1, close - open - 1);
}

int HashSlot(absl::string_view name) {
  name = HashedPart(name);
  boost::crc_optimal<16, 0x1021> xmodem;
  xmodem.process_bytes(name.data(), name.size());
  return xmodem.checksum() % kHashSlots;
}

ValkeyServers::ValkeyServers(const std::vector<ServerAddress>& seeds, Login login,
                             absl::Duration timeout)
    : login_(std::move(login)), timeout_(absl::ToChronoNanoseconds(timeout)) {
  const MutexLock lock(mutex_);
  for (const ServerAddress& seed : seeds) seeds_.push_back(Find(seed, nullptr));
  members_ = seeds_;
  is_cluster_ = seeds_.size() > 1;
  owners_.assign(kHashSlots, seeds_.front());
}

ValkeyServers::Server* ValkeyServers::Find(ServerAddress address, const Server* from) {
  if (address.host.empty() && from != nullptr) address.host = from->address_.host;
  const auto [entry, is_new] = servers_.try_emplace(address.ToString());
  if (is_new) entry->second.address_ = std::move(address);
  return &entry->second;
}

ValkeyServers::Server* ValkeyServers::OwnerOf(int hash_slot) {
  const MutexLock lock(mutex_);
  return owners_[hash_slot];
}

std::vector<ValkeyServers::Server*> ValkeyServers::Primaries() {
  const MutexLock lock(mutex_);
  std::vector<Server*> primaries;
  for (Server* owner : owners_) {
    if (std::ranges::find(primaries, owner) == primaries.end()) primaries.push_back(owner);
  }
  return primaries;
}

std::optional<ValkeyServers::Redirect> ValkeyServers::Follow(const Server& from,
                                                             absl::string_view error) {
  const std::vector<absl::string_view> words = absl::StrSplit(error, ' ');
  const MutexLock lock(mutex_);
  if (words[0] == "CLUSTERDOWN" || words[0] == "MOVED") is_cluster_ = map_in_doubt_ = true;
  if (words.size() != 3 || (words[0] != "MOVED" && words[0] != "ASK")) return std::nullopt;

  // An IPv6 host comes without brackets.
  const size_t colon = words[2].rfind(':');
  ServerAddress address{.host = std::string{words[2].substr(0, colon)}};
  int hash_slot = 0;
  if (colon == absl::string_view::npos || address.host == kUnknownHost ||
      !absl::SimpleAtoi(words[2].substr(colon + 1), &address.port) || address.port < 1 ||
      address.port > 65535 || !absl::SimpleAtoi(words[1], &hash_slot) || hash_slot < 0 ||
      hash_slot >= kHashSlots) {
    return std::nullopt;
  }
  const Redirect redirect{Find(std::move(address), &from), words[0] == "ASK"};
  if (!redirect.once) owners_[hash_slot] = redirect.server;
  return redirect;
}

ValkeyServers::Server* ValkeyServers::TakeServerToAsk() {
  const auto now = SteadyClock::now();
  const MutexLock lock(mutex_);
  if (!is_cluster_ || !map_in_doubt_ || now < next_map_) return nullptr;
  auto next = std::ranges::find_if(members_, [](const Server* server) {
    return server->failure_.ok() && server->silence_ == SteadyClock::duration::zero();
  });
  if (next == members_.end()) {
    next =
        std::ranges::find_if(members_, [&](const Server* each) { return now >= each->next_try_; });
  }
  if (next == members_.end()) return nullptr;
  next_map_ = now + kMapInterval;
  std::rotate(next, next + 1, members_.end());
  return members_.back();
}

// The reply lists ranges as [first, last, primary, replica...], and each node as [host, port, ...].
void ValkeyServers::LearnMap(const Server& from, const redisReply& slots) {
  const MutexLock lock(mutex_);
  map_in_doubt_ = false;
  // An error or an empty map says nothing of the other nodes, and the seeds may all be gone.
  if (ElementsOf(slots).empty()) return;
  is_cluster_ = true;
  std::vector<Server*> listed = seeds_;
  for (const redisReply* range : ElementsOf(slots)) {
    const absl::Span<redisReply* const> fields = ElementsOf(*range);
    if (fields.size() < 3 || !IsInteger(*fields[0], 0, kHashSlots - 1) ||
        !IsInteger(*fields[1], fields[0]->integer, kHashSlots - 1)) {
      continue;
    }
    for (size_t i = 2; i < fields.size(); ++i) {
      const absl::Span<redisReply* const> node = ElementsOf(*fields[i]);
      if (node.size() < 2 || TextOf(*node[0]) == kUnknownHost || !IsInteger(*node[1], 1, 65535)) {
        continue;
      }
      Server* server =
          Find({std::string{TextOf(*node[0])}, static_cast<int>(node[1]->integer)}, &from);
      if (std::ranges::find(listed, server) == listed.end()) listed.push_back(server);
      if (i > 2) continue;
      std::fill(owners_.begin() + fields[0]->integer, owners_.begin() + fields[1]->integer + 1,
                server);
    }
  }
  // Those that stay keep their turn, so that one node's outdated view is not asked for again.
  std::erase_if(members_, [&](Server* server) {
    const bool gone = std::erase(listed, server) == 0;
    if (gone) server->idle_.clear();
    return gone;
  });
  members_.insert(members_.begin(), listed.begin(), listed.end());
}

absl::Status ValkeyServers::Admit(Server& server) {
  const auto now = SteadyClock::now();
  const MutexLock lock(mutex_);
  if (server.failure_.ok()) return absl::OkStatus();
  map_in_doubt_ = true;  // A replica may have taken over.
  if (now < server.next_try_) return Unshared(server.failure_);
  server.trial_start_ = now;
  server.next_try_ = now + std::min(timeout_, kLongestBackOff);
  return absl::OkStatus();
}

// A busy server is no farther away, so the estimate rises slowly.
void ValkeyServers::ReportRoundTrip(Server& server, SteadyClock::duration sample) {
  const MutexLock lock(mutex_);
  server.round_trip_ = std::min(sample, server.round_trip_.value_or(sample) * 5 / 4);
}

std::optional<SteadyClock::duration> ValkeyServers::RoundTrip(const Server& server) {
  const MutexLock lock(mutex_);
  return server.round_trip_;
}

int ValkeyServers::CountReadingCalls(Server& server, int change) {
  const MutexLock lock(mutex_);
  return server.reading_calls_ += change;
}

void ValkeyServers::ReportAnswer(Server& server) {
  {
    const MutexLock lock(mutex_);
    server.silence_ = {};
    server.silence_end_ = SteadyClock::now();
    server.back_off_ = {};
    if (std::exchange(server.failure_, absl::OkStatus()).ok()) return;
  }
  Log(LogLevel::kInfo, absl::StrCat("server ", server.address_.ToString(), " answers again"));
}

absl::Status ValkeyServers::ReportFailure(Server& server, const absl::Status& failure,
                                          bool silent) {
  absl::Status named = Named(server.address_, failure);
  bool was_up = false;
  {
    const MutexLock lock(mutex_);
    was_up = std::exchange(server.failure_, Unshared(named)).ok();
    server.idle_.clear();
    server.silence_ = {};
    server.back_off_ = std::clamp(2 * server.back_off_, kFirstBackOff, kLongestBackOff);
    server.next_try_ = SteadyClock::now() + server.back_off_;
    if (silent) server.next_try_ += timeout_;
    server.trial_start_ = SteadyClock::time_point::max();
    map_in_doubt_ = true;
  }
  if (was_up) Log(LogLevel::kWarning, named.message());
  return named;
}

absl::Status ValkeyServers::ReportHangUp(Server& server, const absl::Status& failure,
                                         SteadyClock::time_point start) {
  const MutexLock lock(mutex_);
  // If this was the one call let through after a back-off, the next one takes its place.
  if (start >= server.trial_start_) server.next_try_ = SteadyClock::now();
  return Named(server.address_, failure);
}

void ValkeyServers::ReportCutShort(Server& server, SteadyClock::time_point start, bool heard) {
  {
    const MutexLock lock(mutex_);
    const auto now = SteadyClock::now();
    // Calls that wait side by side count once.
    server.silence_ += now - std::max(start, std::exchange(server.silence_end_, now));
    if (heard) server.silence_ = {};
    if (server.silence_ < timeout_) {
      // If this was the one call let through after a back-off, the next one takes its place.
      if (start >= server.trial_start_) server.next_try_ = now;
      return;
    }
  }
  ReportFailure(server, absl::UnavailableError("it does not answer"), true).IgnoreError();
}

bool ValkeyServers::Retire(Server& server, const Connection& connection) {
  const auto now = SteadyClock::now();
  const MutexLock lock(mutex_);
  if (connection.opened() < server.retired_) return true;
  if (now < server.retired_ + kRetireInterval) return false;
  server.retired_ = now;
  server.idle_.clear();
  map_in_doubt_ = true;
  return true;
}

std::unique_ptr<Connection> ValkeyServers::TakeIdle(Server& server) {
  const MutexLock lock(mutex_);
  if (server.idle_.empty()) return nullptr;
  std::unique_ptr<Connection> connection = std::move(server.idle_.back());
  server.idle_.pop_back();
  return connection;
}

void ValkeyServers::KeepIdle(Server& server, std::unique_ptr<Connection> connection) {
  const MutexLock lock(mutex_);
  if (connection->opened() >= server.retired_) server.idle_.push_back(std::move(connection));
}

}  // namespace kvtier::internal
