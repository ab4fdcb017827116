// The Valkey store in a build without TLS.

#include "storage/store_support.h"

namespace kvtier::test {
namespace {

TEST(ValkeyTls, ABuildWithoutItSaysSoAndSendsNothing) {
  SKIP_WITHOUT_VALKEY();
  const RedisServer server;
  EXPECT_TRUE(Fails(OpenStore("rediss://:s3cret@" + server.address()),
                    absl::StatusCode::kUnimplemented, {"no TLS", "KVTIER_TLS"}));
  EXPECT_EQ(server.Info("total_connections_received:"), 1);  // The one that asks.
}

}  // namespace
}  // namespace kvtier::test
