#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/host_cache.h"
#include "kvtier/host_cache_server.h"
#include "protocol_generated.h"
#include "server/wire/connection.h"

// protocol.fbs on a Connection.
namespace kvtier::internal {

using Verb = wire::Verb;

struct WireRequest : wire::RequestT {
  // A view of the caller's, or of the message that was parsed.
  absl::Span<const PageKey> keys;
};

struct WireReply : wire::ReplyT {
  std::vector<PageKey> keys;
};

inline constexpr uint16_t kProtocolVersion = 1;
inline constexpr int64_t kLongestRequest = HostCache::kMaxKeys * PageKey::kBytes + kMiB;
// A reservation evicts at most its own length and a 128th of the largest pool.
inline constexpr int64_t kLongestReply = 4 * kLongestRequest;

inline constexpr int64_t kMaxNameBytes = 256;
inline constexpr int64_t kMaxEvents = int64_t{1} << 20;
inline constexpr int64_t kMaxPools = 64;

absl::Status SendGreeting(Connection& connection, absl::Time deadline);
// The peer's version.
absl::StatusOr<int> ReceiveGreeting(Connection& connection, absl::Time deadline);

absl::Status Send(Connection& connection, const WireRequest& request, absl::Time deadline,
                  int descriptor = -1);
absl::Status Send(Connection& connection, const WireReply& reply, int descriptor = -1);
// Both refuse bytes that are no such message, or whose keys are cut or too many.
absl::StatusOr<WireRequest> ParseRequest(Connection::Bytes bytes);
absl::StatusOr<WireReply> ParseReply(Connection::Bytes bytes);

WireRequest RequestFor(Verb verb, absl::Span<const PageKey> keys = {});
WireReply ReplyWith(const absl::Status& status);
absl::Status StatusOf(const WireReply& reply);
// Of what an engine may ask for.
absl::Status CheckJoin(const wire::JoinT& join);
absl::Status CheckLease(const std::string& name, absl::Duration time);
absl::Status CheckKeyCount(absl::Span<const PageKey> keys);

// A view of `bytes`.
absl::Span<const PageKey> KeysIn(Connection::Bytes bytes);

void PackEvents(const CacheEvents& events, WireReply& reply);
CacheEvents UnpackEvents(const WireReply& reply);
void PackStatus(const ServerStatus& status, WireReply& reply);
ServerStatus UnpackStatus(const WireReply& reply);

}  // namespace kvtier::internal
