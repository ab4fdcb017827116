#include "storage/valkey/valkey_exchange.h"

#include <poll.h>

#include <algorithm>
#include <list>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "core/status.h"

namespace kvtier::internal {
namespace {

using Server = ValkeyServers::Server;

// A connection takes further commands while it is within these. They are wide, so that a call
// rarely waits for a reply before it has sent all. The first two bound what a proxy or the server
// has to buffer. The last has a page's checksum taken shortly before the page is sent.
constexpr size_t kOwedReplies = 4096;
constexpr int64_t kMostOwedReadBytes = 8 * kMiB;
constexpr int64_t kUnsentBytes = 1 * kMiB;
// A server copies all that it has been asked for before it sends any, so asking for more than keeps
// the network busy only slows it down. Calls that read at once share that.
constexpr int64_t kLeastOwedReadBytes = 2 * kMiB;
constexpr double kConnectionBytesPerSecond = 1e9;
// Less than this is not worth another connection.
constexpr int64_t kBytesPerConnection = 64 * kKiB;
constexpr int kMaxRedirects = 5;

absl::Status ErrorOf(const Server& server, absl::string_view text) {
  using Code = absl::StatusCode;
  Code code = Code::kUnavailable;
  if (absl::StartsWith(text, "OOM")) code = Code::kResourceExhausted;
  // The name holds a list or the like, which is no page, and which a SET replaces.
  if (absl::StartsWith(text, "WRONGTYPE")) code = Code::kNotFound;
  if (absl::StartsWith(text, "NOAUTH")) code = Code::kUnauthenticated;
  if (absl::StartsWith(text, "NOPERM")) code = Code::kPermissionDenied;
  if (absl::StrContains(text, "cluster support disabled")) code = Code::kUnimplemented;
  return {code, absl::StrCat("server ", server.address().ToString(), ": ", text.substr(0, 200))};
}

absl::Status Silence(const Connection& connection) {
  return absl::UnavailableError(
      connection.is_in_handshake() ? "it does not answer the TLS handshake" : "it does not answer");
}

// The errors of a server that a failover leaves behind: demoted, cut off, restarted, or with a
// broken disk. Before Redis 7 a script puts words of its own first.
bool IsUnfitPrimary(absl::string_view text) {
  return std::ranges::any_of(
      std::array{"READONLY ", "MASTERDOWN ", "NOREPLICAS ", "LOADING ", "MISCONF "},
      [&](const char* code) { return absl::StrContains(text, code); });
}

int64_t OwedReadBytes(std::optional<SteadyClock::duration> round_trip, int calls) {
  if (!round_trip) return kMostOwedReadBytes;
  const double bytes =
      std::chrono::duration<double>(*round_trip).count() * kConnectionBytesPerSecond / calls;
  return static_cast<int64_t>(std::clamp<double>(bytes, kLeastOwedReadBytes, kMostOwedReadBytes));
}

// One call's traffic, driven by the calling thread.
class Exchange {
 public:
  Exchange(ValkeyServers& servers, const ValkeyStoreOptions& options, const ValkeyBatch& batch)
      : servers_(servers), options_(options), batch_(batch) {}

  // The last result is that of asking `map_source`, which may be null.
  std::vector<absl::Status> Run(Server* map_source, absl::Time deadline) {
    results_.assign(batch_.items.size() + 1,
                    absl::DeadlineExceededError("the deadline passed before the server answered"));
    if (map_source != nullptr)
      Enqueue(map_source, {.kind = Kind::kMap, .item = batch_.items.size()});
    for (size_t i = 0; i < batch_.items.size(); ++i) {
      Enqueue(batch_.items[i].server, {.item = i, .bytes = batch_.items[i].bytes});
    }
    // Through the steady clock, so that setting the time does not stretch the wait.
    const SteadyClock::time_point end =
        SteadyClock::now() +
        absl::ToChronoNanoseconds(
            std::clamp(deadline - absl::Now(), absl::ZeroDuration(), absl::Hours(24 * 365)));
    while (unfinished_ > 0 && SteadyClock::now() < end) {
      for (auto& [server, route] : routes_) Dispatch(route);
      if (unfinished_ > 0) Poll(end);
    }
    for (auto& [server, route] : routes_) Close(route);
    return std::move(results_);
  }

  // A server hung up on an optional batch.
  bool was_hung_up_on() const { return was_hung_up_on_; }

 private:
  enum class Kind { kItem, kMap, kAsking };

  struct Request {
    Kind kind = Kind::kItem;
    size_t item = 0;
    int64_t bytes = 0;
    bool asking = false;
    int redirects = 0;
  };

  // A connection, and the requests whose replies it owes, oldest first.
  struct Link {
    std::unique_ptr<Connection> connection;
    std::deque<Request> owed;
    int64_t owed_bytes = 0;
    bool is_reused = false;    // An earlier call opened it,
    bool maybe_stale = false;  // and it has not answered this one.
    bool is_retired = false;   // What it owes is to be sent again, on a new connection.
    SteadyClock::time_point last_traffic;
  };

  // This call's dealings with one server.
  struct Route {
    Server* server = nullptr;
    absl::Status failure;
    std::deque<Request> waiting;
    std::list<Link> links;
    bool heard = false;     // It has sent something,
    bool answered = false;  // and a whole reply.
    bool trust_idle = true;
    int64_t owed_read_bytes = 0;  // The limit for each link.
    SteadyClock::time_point start;
  };

  void Enqueue(Server* server, const Request& request) {
    const auto [entry, is_new] = routes_.try_emplace(server);
    Route& route = entry->second;
    if (is_new) {
      route.server = server;
      route.failure = servers_.Admit(*server);
      if (batch_.reads) {
        route.owed_read_bytes =
            OwedReadBytes(servers_.RoundTrip(*server), servers_.CountReadingCalls(*server, +1));
      }
      route.start = SteadyClock::now();
    }
    route.waiting.push_back(request);
    ++unfinished_;
  }

  void Finish(const Request& request, absl::Status status) {
    if (request.kind == Kind::kAsking) return;
    results_[request.item] = std::move(status);
    --unfinished_;
  }

  void Dispatch(Route& route) {
    while (!route.waiting.empty()) {
      Link* link = route.failure.ok() ? ChooseLink(route) : nullptr;
      if (link == nullptr && route.failure.ok()) return;
      const Request request = route.waiting.front();
      route.waiting.pop_front();
      if (link == nullptr) {
        Finish(request, route.failure);
        continue;
      }
      if (request.asking) {
        link->connection->Queue(Command::Of({"ASKING"}));
        link->owed.push_back({.kind = Kind::kAsking});
      }
      link->connection->Queue(request.kind == Kind::kMap ? Command::Of({"CLUSTER", "SLOTS"})
                                                         : batch_.command(request.item));
      link->owed.push_back(request);
      link->owed_bytes += request.bytes;
    }
  }

  bool IsFull(const Route& route, const Link& link) const {
    // A second page is asked for while the first one comes.
    const int64_t read_bytes = link.owed.size() < 2 ? kMostOwedReadBytes : route.owed_read_bytes;
    return link.owed.size() >= kOwedReplies || link.connection->unsent_bytes() >= kUnsentBytes ||
           (batch_.reads && link.owed_bytes >= read_bytes);
  }

  // The least busy link, or a new one. Null if all are full, or if the route has now failed.
  Link* ChooseLink(Route& route) {
    const auto least = std::ranges::min_element(route.links, {}, [&](const Link& link) {
      return std::pair(IsFull(route, link), link.owed_bytes);
    });
    if (least != route.links.end()) {
      const bool is_busy =
          least->owed_bytes >= kBytesPerConnection || least->owed.size() >= kOwedReplies;
      if (!is_busy || route.links.size() >= options_.connections) {
        if (least->owed.empty()) least->last_traffic = SteadyClock::now();
        return IsFull(route, *least) ? nullptr : &*least;
      }
    }
    Link link{.connection = route.trust_idle ? servers_.TakeIdle(*route.server) : nullptr};
    link.is_reused = link.maybe_stale = link.connection != nullptr;
    if (link.connection == nullptr) {
      absl::StatusOr<std::unique_ptr<Connection>> opened =
          Connection::Open(route.server->address(), servers_.login());
      if (!opened.ok()) {
        route.failure = servers_.ReportFailure(*route.server, opened.status(), /*silent=*/false);
        return nullptr;
      }
      link.connection = *std::move(opened);
    }
    link.last_traffic = SteadyClock::now();
    return &route.links.emplace_back(std::move(link));
  }

  // Waits for traffic, a link's time-out or `end`, and serves the links.
  void Poll(SteadyClock::time_point end) {
    std::vector<pollfd> sockets;
    std::vector<std::pair<Route*, std::list<Link>::iterator>> links;
    for (auto& [server, route] : routes_) {
      for (auto link = route.links.begin(); link != route.links.end(); ++link) {
        if (link->owed.empty()) continue;
        sockets.push_back({link->connection->fd(), link->connection->poll_events(), 0});
        links.emplace_back(&route, link);
        end = std::min(end, link->last_traffic + servers_.timeout());
      }
    }
    const auto before = SteadyClock::now();
    const auto wait = std::chrono::ceil<std::chrono::milliseconds>(end - before);
    if (poll(sockets.data(), sockets.size(), std::max<int64_t>(wait.count(), 0)) < 0) return;

    for (size_t i = 0; i < links.size(); ++i) {
      auto [route, link] = links[i];
      // Time that this thread spent away from its sockets is not the server's silence.
      const bool silent =
          sockets[i].revents == 0 && before >= link->last_traffic + servers_.timeout();
      absl::Status status = silent ? Silence(*link->connection) : absl::OkStatus();
      if (sockets[i].revents != 0) status = Serve(*route, *link);
      if (status.ok() && !link->is_retired) continue;
      Abandon(*route, *link, status, silent);
      route->links.erase(link);
    }
  }

  absl::Status Serve(Route& route, Link& link) {
    const Connection::Traffic before = link.connection->traffic();
    KVTIER_RETURN_IF_ERROR(
        link.connection->Advance([&](const Reply& reply) { TakeReply(route, link, reply); }));
    if (link.connection->traffic() != before) link.last_traffic = SteadyClock::now();
    route.heard |= link.connection->traffic().received != before.received;
    return absl::OkStatus();
  }

  void TakeReply(Route& route, Link& link, const Reply& reply) {
    Request request = link.owed.front();
    link.owed.pop_front();
    link.owed_bytes -= request.bytes;
    link.maybe_stale = false;
    if (!std::exchange(route.answered, true)) {
      servers_.ReportAnswer(*route.server);
      if (!batch_.reads) servers_.ReportRoundTrip(*route.server, SteadyClock::now() - route.start);
    }
    if (request.kind == Kind::kAsking) return;
    if (request.kind == Kind::kMap) servers_.LearnMap(*route.server, reply.value);

    if (reply.value.type != REDIS_REPLY_ERROR) {
      Finish(request,
             request.kind == Kind::kItem ? batch_.result(request.item, reply) : absl::OkStatus());
      return;
    }
    if (link.is_reused && IsUnfitPrimary(TextOf(reply.value)) &&
        servers_.Retire(*route.server, *link.connection)) {
      link.is_retired = true;
      route.waiting.push_back(request);
      return;
    }
    const std::optional<ValkeyServers::Redirect> redirect =
        servers_.Follow(*route.server, TextOf(reply.value));
    Finish(request, ErrorOf(*route.server, TextOf(reply.value)));
    if (redirect.has_value() && ++request.redirects <= kMaxRedirects) {
      results_[request.item] = absl::DeadlineExceededError("the deadline passed during a redirect");
      request.asking = redirect->once;
      Enqueue(redirect->server, request);
    }
  }

  void Abandon(Route& route, const Link& link, const absl::Status& status, bool silent) {
    // That it was closed while it was idle says nothing about the server now.
    if (link.is_retired || (link.maybe_stale && !silent)) {
      route.trust_idle = false;
      for (const Request& request : link.owed) {
        if (request.kind != Kind::kAsking) route.waiting.push_back(request);
      }
      return;
    }
    if (route.failure.ok() && !absl::IsAborted(status)) {
      route.failure = servers_.ReportFailure(*route.server, status, silent);
    } else if (route.failure.ok()) {
      was_hung_up_on_ = batch_.optional;
      const absl::Status hung_up = absl::UnavailableError(status.message());
      route.failure = batch_.optional ? servers_.ReportHangUp(*route.server, hung_up, route.start)
                                      : servers_.ReportFailure(*route.server, hung_up, silent);
    }
    for (const Request& request : link.owed) Finish(request, route.failure);
  }

  void Close(Route& route) {
    if (batch_.reads) servers_.CountReadingCalls(*route.server, -1);
    if (!route.answered && route.failure.ok() && !route.links.empty()) {
      servers_.ReportCutShort(*route.server, route.start, route.heard);
    }
    for (Link& link : route.links) {
      if (link.connection->is_idle()) {
        servers_.KeepIdle(*route.server, std::move(link.connection));
      }
    }
  }

  ValkeyServers& servers_;
  const ValkeyStoreOptions& options_;
  const ValkeyBatch& batch_;
  std::map<Server*, Route> routes_;
  std::vector<absl::Status> results_;
  size_t unfinished_ = 0;
  bool was_hung_up_on_ = false;
};

}  // namespace

std::vector<absl::Status> RunBatch(ValkeyServers& servers, const ValkeyStoreOptions& options,
                                   const ValkeyBatch& batch, absl::Time deadline) {
  if (batch.items.empty()) return {};
  std::vector<absl::Status> results =
      Exchange(servers, options, batch).Run(servers.TakeServerToAsk(), deadline);
  results.pop_back();
  return results;
}

absl::Status FetchMap(ValkeyServers& servers, const ValkeyStoreOptions& options, Server* server) {
  // A server that is silent times out first; this only ends one that never stops talking.
  const absl::Time deadline = absl::Now() + 4 * options.timeout;
  const ValkeyBatch nothing{.optional = true};
  Exchange exchange(servers, options, nothing);
  absl::Status status = exchange.Run(server, deadline).back();
  if (!exchange.was_hung_up_on()) return status;

  const ValkeyBatch ping{.items = {{server}},
                         .command = [](size_t) { return Command::Of({"PING"}); },
                         .result = [](size_t, const Reply&) { return absl::OkStatus(); }};
  KVTIER_RETURN_IF_ERROR(Exchange(servers, options, ping).Run(nullptr, deadline).front());
  return absl::UnimplementedError(absl::StrCat("server ", server->address().ToString(),
                                               " hangs up on CLUSTER SLOTS, as a proxy does"));
}

}  // namespace kvtier::internal
