#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/host_cache.h"
#include "kvtier/host_cache_server.h"
#include "protocol_generated.h"
#include "server/wire/message_socket.h"

// protocol.fbs on a MessageSocket.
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
inline constexpr int64_t kMaxGroups = 4096;

absl::Status SendGreeting(MessageSocket& connection, absl::Time deadline);
// The peer's version.
absl::StatusOr<int> ReceiveGreeting(MessageSocket& connection, absl::Time deadline);

absl::Status Send(MessageSocket& connection, const WireRequest& request, absl::Time deadline,
                  int descriptor = -1);
absl::Status Send(MessageSocket& connection, const WireReply& reply, int descriptor = -1);
// Both refuse bytes that are no such message, or whose keys are cut or too many.
absl::StatusOr<WireRequest> ParseRequest(MessageSocket::Bytes bytes);
absl::StatusOr<WireReply> ParseReply(MessageSocket::Bytes bytes);

WireRequest RequestFor(Verb verb, absl::Span<const PageKey> keys = {});
WireReply ReplyWith(const absl::Status& status);
absl::Status StatusOf(const WireReply& reply);
// Of what an engine may ask for.
absl::Status CheckJoin(const wire::JoinT& join);
absl::Status CheckLease(const std::string& name, absl::Duration time);
absl::Status CheckKeyCount(absl::Span<const PageKey> keys);

// A view of `bytes`.
absl::Span<const PageKey> KeysIn(MessageSocket::Bytes bytes);

// `keys` gets the groups' keys, and the request is a view of them.
WireRequest PackGroups(absl::Span<const GroupKeys> groups, std::vector<PageKey>& keys);
absl::StatusOr<std::vector<GroupKeys>> UnpackGroups(const WireRequest& request);
void PackEvents(const CacheEvents& events, WireReply& reply);
CacheEvents UnpackEvents(const WireReply& reply);
void PackStatus(const ServerStatus& status, WireReply& reply);
ServerStatus UnpackStatus(const WireReply& reply);

}  // namespace kvtier::internal
