// The Valkey store with something between it and its server.

#include <thread>

#include "storage/store_support.h"
#include "storage/tcp_proxy.h"

namespace kvtier::test {
namespace {

class ValkeyNetwork : public ::testing::Test {
 protected:
  void SetUp() override { SKIP_WITHOUT_VALKEY(); }
  const CapturedLog log_;
};

TEST_F(ValkeyNetwork, CallsSendAllTheirCommandsSideBySideBeforeAnyReplyComes) {
  const RedisServer server;
  TcpProxy proxy(server.port());
  const Store store = OpenPatient(proxy.url());
  const Keys stored = MakeKeys(12, "stored");
  ASSERT_EQ(Put(store, stored, 2 * kMiB), All('+', 12));
  server.Cli({"CONFIG", "RESETSTAT"});

  proxy.SetDelay(absl::InfiniteDuration());
  const std::jthread calls[] = {
      std::jthread([&] { EXPECT_EQ(Put(store, MakeKeys(20, "big"), 2 * kMiB), All('+', 20)); }),
      std::jthread([&] { EXPECT_EQ(Put(store, MakeKeys(2000, "small"), 10), All('+', 2000)); }),
      std::jthread([&] { EXPECT_EQ(Get(store, stored, 2 * kMiB), All('+', 12)); }),
      std::jthread([&] { EXPECT_EQ(Contains(store, MakeKeys(5000)), All('-', 5000)); }),
      std::jthread([&] { EXPECT_EQ(Claim(store, MakeKeys(3000)), All('-', 3000)); })};
  WaitUntil("the server has run every command", [&] {
    return server.Info("cmdstat_set:calls=") == 2020 && server.Info("cmdstat_get:calls=") == 12 &&
           server.Info("cmdstat_touch:calls=") == 8000;
  });
  proxy.SetDelay(absl::ZeroDuration());
}

}  // namespace
}  // namespace kvtier::test
