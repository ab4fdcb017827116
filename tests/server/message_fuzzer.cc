// Feeds the server's parser and verbs. Configure as tests/storage/reader_fuzzer.cc says, and then:
//
//   cmake --build build-fuzz --target kvtier-server-fuzzer
//   build-fuzz/bin/kvtier-server-fuzzer -max_total_time=300

#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "server/service/dialogue.h"

namespace kvtier::internal {
namespace {

#define REQUIRE(condition) ((condition) ? void() : std::abort())

constexpr int kClients = 3;
constexpr int64_t kPageBytes = 512;
constexpr int64_t kArenaBytes = 24 * kPageBytes;
constexpr int kKeys = 48;

class Input {
 public:
  explicit Input(MessageSocket::Bytes bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  int Below(int end) { return empty() ? 0 : Take(1)[0] % end; }
  std::vector<uint8_t> Take(size_t most) {
    const MessageSocket::Bytes taken = rest_.subspan(0, most);
    rest_.remove_prefix(taken.size());
    return {taken.begin(), taken.end()};
  }

 private:
  MessageSocket::Bytes rest_;
};

// It has every key whose number is not a multiple of 8.
class MostKeys final : public PageStore {
  static absl::Status Has(std::string_view key) {
    return key[0] % 8 != 0 ? absl::OkStatus() : absl::NotFoundError("");
  }
  void DoContains(absl::Span<const std::string_view> keys, absl::Time,
                  absl::Span<absl::Status> results) override {
    std::ranges::transform(keys, results.begin(), Has);
  }
  void DoGet(absl::Span<const Read> reads, absl::Time, absl::Span<absl::Status> results) override {
    std::ranges::transform(reads, results.begin(), Has, &Read::key);
  }
  void DoPut(absl::Span<const Write>, absl::Time, absl::Span<absl::Status> results) override {
    std::ranges::fill(results, absl::OkStatus());
  }
  void DoErase(absl::Span<const std::string_view>, absl::Time,
               absl::Span<absl::Status> results) override {
    std::ranges::fill(results, absl::OkStatus());
  }
};

// A fuzzer would rarely find a well-formed request about pages that the server has.
std::vector<uint8_t> PlausibleRequest(Input& input, Verb verb, const std::vector<int32_t>& given) {
  std::vector<PageKey> keys(input.Below(10));
  int number = input.Below(kKeys);
  for (PageKey& key : keys) {
    key.bytes[0] = number = input.Below(4) == 0 ? input.Below(kKeys) : (number + 1) % kKeys;
  }
  WireRequest request = RequestFor(verb);
  if (input.Below(3) == 0) {
    request.parent.resize(PageKey::kBytes);
    request.parent[0] = input.Below(kKeys);
  }
  request.each = input.Below(4) == 0;
  request.entries = given;
  if (input.Below(3) == 0) request.entries.assign(input.Below(4), input.Below(32) - 2);
  request.name = std::string(input.Below(3), 'n');
  request.nanoseconds = (input.Below(4) - 1) * int64_t{1'000'000'000};
  request.fetch = input.Below(4);
  const int in_first = input.Below(11);
  for (const int64_t count : {int64_t{in_first}, std::ssize(keys) - in_first}) {
    request.groups.emplace_back(count, input.Below(40), input.Below(4));
  }
  request.join = std::make_unique<wire::JoinT>();
  request.join->attachment = std::string(1, 'a' + input.Below(2));
  request.join->pools.emplace_back(input.Below(8) == 0 ? input.Below(256) * 64 : kPageBytes, 16, 1);
  request.join->max_events = input.Below(8);
  request.join->again = input.Below(2) == 0;

  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(wire::Request::Pack(builder, &request));
  const uint64_t length = builder.GetSize();
  std::vector<uint8_t> message(sizeof length);
  std::memcpy(message.data(), &length, sizeof length);
  message.insert(message.end(), builder.GetBufferPointer(), builder.GetBufferPointer() + length);
  for (const PageKey& key : keys) message.insert(message.end(), key.bytes.begin(), key.bytes.end());
  return message;
}

class Client {
 public:
  Client(PoolSet& pools, const Bell& never) : dialogue_(pools, 0), never_(never) {}
  ~Client() {
    send(token_.fd(), "", 1, MSG_NOSIGNAL);
    token_ = Descriptor();
    dialogue_.End(never_);
  }

  void Act(Input& input) {
    const int style = input.Below(16);
    const auto verb = token_.is_open() || style == 0
                          ? static_cast<Verb>(input.Below(static_cast<int>(Verb::MAX) + 2))
                          : Verb::kJoin;
    std::vector<int32_t>& given = verb == Verb::kHold || verb == Verb::kRelease ? held_ : reserved_;
    std::vector<uint8_t> message = PlausibleRequest(input, verb, given);
    if (style == 1) message = input.Take(input.Below(256));
    if (style == 2) message.resize(input.Below(256));
    for (int flips = style == 3 ? 1 + input.Below(3) : 0; flips > 0; --flips) {
      message[input.Below(std::ssize(message))] = input.Below(256);
    }
    Dialogue::Answer answer = dialogue_.Reply(message, Descriptor());
    if (answer.reply.grant) token_ = std::move(answer.descriptor);
    if (!answer.reply.entries.empty()) given = answer.reply.entries;
    std::erase(given, -1);
  }

 private:
  Dialogue dialogue_;
  const Bell& never_;
  Descriptor token_;
  std::vector<int32_t> held_;
  std::vector<int32_t> reserved_;
};

void FuzzFraming(MessageSocket::Bytes bytes) {
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  MessageSocket connection{Descriptor(ends[0]), kLongestRequest};
  send(Descriptor(ends[1]).fd(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  size_t received = 0;
  while (true) {
    const absl::StatusOr<MessageSocket::Bytes> message = connection.Receive(absl::InfiniteFuture());
    if (!message.ok()) return;
    received += sizeof(uint64_t);
    REQUIRE(*message == bytes.subspan(received, message->size()));
    received += message->size();
    ParseRequest(*message).IgnoreError();
  }
}

void FuzzVerbs(Input input) {
  const Bell never = *Bell::Create();
  const HostCacheServerOptions options = {.eviction = static_cast<EvictionPolicy>(input.Below(2)),
                                          .hold_share = 1.0 / (1 + input.Below(3)),
                                          .idle_time = absl::ZeroDuration()};
  PoolSet pools(options, *Arena::Create(kArenaBytes, std::nullopt, MemoryGrant(nullptr)),
                input.Below(2) == 0 ? std::make_shared<MostKeys>() : nullptr);
  {
    std::map<int, Client> clients;
    while (!input.empty()) {
      const int number = input.Below(kClients);
      if (input.Below(32) == 0) clients.erase(number);
      clients.try_emplace(number, pools, never).first->second.Act(input);
    }
  }
  // Whatever they did, nothing is left of them.
  REQUIRE(pools.status().engines.empty());
  for (const std::shared_ptr<ServedPool>& pool : pools.pools()) {
    REQUIRE(pool->Drain(absl::Minutes(1)).ok());
    REQUIRE(pool->Clear().kept == 0);
    REQUIRE(pool->status().free_pages == pool->status().pages);
  }
}

}  // namespace
}  // namespace kvtier::internal

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kvtier::internal::FuzzFraming({data, size});
  kvtier::internal::FuzzVerbs(kvtier::internal::Input({data, size}));
  return 0;
}
