#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/mutex.h"
#include "storage/valkey/valkey_connection.h"

namespace kvtier::internal {

inline constexpr int kHashSlots = 16384;

// The name's hash tag, or all of it if it has none.
absl::string_view HashedPart(absl::string_view name);
// The cluster's hash slot for a key's name.
int HashSlot(absl::string_view name);

// What the calls on one store share: which server has which hash slot, which servers are down, and
// idle connections. A single server is a cluster that never redirects. Thread-safe.
class ValkeyServers {
 public:
  // Lives as long as its ValkeyServers.
  class Server {
   public:
    const ServerAddress& address() const { return address_; }

   private:
    friend class ValkeyServers;
    ServerAddress address_;
    // The rest are guarded by the owner's `mutex_`.
    std::vector<std::unique_ptr<Connection>> idle_;
    absl::Status failure_;  // OK while it is taken to be up.
    SteadyClock::duration back_off_{};
    SteadyClock::time_point next_try_;
    // When a call was last let through. The maximum if it has failed since.
    SteadyClock::time_point trial_start_;
    // How long calls have waited for it in vain since it was last heard, and until when.
    SteadyClock::duration silence_{};
    SteadyClock::time_point silence_end_;
    // Connections opened before this may lead to a server that has lost the address.
    SteadyClock::time_point retired_;
    std::optional<SteadyClock::duration> round_trip_;
    int reading_calls_ = 0;
  };

  struct Redirect {
    Server* server;
    bool once;  // ASK, not MOVED.
  };

  ValkeyServers(const std::vector<ServerAddress>& seeds, Login login, absl::Duration timeout);

  const std::vector<Server*>& seeds() const { return seeds_; }
  const Login& login() const { return login_; }
  SteadyClock::duration timeout() const { return timeout_; }

  Server* OwnerOf(int hash_slot);
  // Each server that owns a hash slot, once.
  std::vector<Server*> Primaries();

  // Reads an error reply of `from` as a redirect, and remembers a MOVED.
  std::optional<Redirect> Follow(const Server& from, absl::string_view error);

  // The server to ask for CLUSTER SLOTS, if the map may be out of date and was not just asked for.
  // Null until there is a sign of a cluster, since a proxy may hang up on that command.
  Server* TakeServerToAsk();
  void LearnMap(const Server& from, const redisReply& slots);

  // Whether a call may use the server. While it is down, one call is let through after each
  // back-off, and the others get the failure at once.
  absl::Status Admit(Server& server);
  void ReportAnswer(Server& server);
  // The time to the first reply of a call that reads no page.
  void ReportRoundTrip(Server& server, SteadyClock::duration sample);
  // About the shortest of late, if any is known.
  std::optional<SteadyClock::duration> RoundTrip(const Server& server);
  // A call begins or ends to read pages. Returns how many do now.
  int CountReadingCalls(Server& server, int change);
  // Returns `failure` with the server's name. `silent` failures cost a time-out each, and so are
  // tried again no sooner than that.
  absl::Status ReportFailure(Server& server, const absl::Status& failure, bool silent);
  // It hung up on a command that it need not know, in a call that began at `start`. That proves
  // nothing. Returns `failure` with the server's name.
  absl::Status ReportHangUp(Server& server, const absl::Status& failure,
                            SteadyClock::time_point start);
  // A call that began at `start` reached its deadline with no reply, which alone proves nothing.
  // Unless it `heard` part of one, its wait counts towards a time-out.
  void ReportCutShort(Server& server, SteadyClock::time_point start, bool heard);

  // The peer of `connection` is unfit to be a primary, and the address may lead to another by now.
  // Gives up all connections made so far, unless that was just done. True if this one is given up.
  bool Retire(Server& server, const Connection& connection);

  // Null if there is none. Only a connection that is owed no reply may be kept.
  std::unique_ptr<Connection> TakeIdle(Server& server);
  void KeepIdle(Server& server, std::unique_ptr<Connection> connection);

 private:
  // An empty host stands for that of `from`.
  Server* Find(ServerAddress address, const Server* from) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Login login_;
  const SteadyClock::duration timeout_;
  std::vector<Server*> seeds_;
  Mutex mutex_;
  std::map<std::string, Server> servers_ ABSL_GUARDED_BY(mutex_);
  std::vector<Server*> owners_ ABSL_GUARDED_BY(mutex_);  // By hash slot.
  // The seeds and all in the last map, next to be asked first.
  std::vector<Server*> members_ ABSL_GUARDED_BY(mutex_);
  bool is_cluster_ ABSL_GUARDED_BY(mutex_) = false;
  bool map_in_doubt_ ABSL_GUARDED_BY(mutex_) = true;
  SteadyClock::time_point next_map_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvtier::internal
