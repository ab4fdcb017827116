#include "kvtier/page_hasher.h"

#include <numeric>
#include <set>

#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

constexpr MhaShape kShape = {.layers = 1, .kv_heads = 2, .head_dim = 8};

std::vector<Token> Count(int tokens) {
  std::vector<Token> ids(tokens);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

PageHasher Hasher(const ModelIdentity& identity = {}, const MhaShape& shape = kShape) {
  return Must(PageHasher::Create(identity, Must(KvGeometry::Mha(shape))));
}

PageKey FirstKey(const PageHasher& hasher, const RequestScope& scope = {}) {
  return Must(hasher.Keys(Count(32), scope)).front();
}

// The value comes from Python's hashlib, following kvtier/page_hasher.h.
TEST(PageHasher, FollowsTheDocumentedDerivation) {
  const PageHasher hasher = Hasher({.model = "m", .weights_version = "1", .rank = 1, .ranks = 2});
  const auto keys =
      Must(hasher.Keys(Count(40), {.adapter = "a", .salt = "s", .media = {{"d", 20, 4}}}));
  ASSERT_EQ(keys.size(), 2);
  EXPECT_EQ(keys[1].ToHex(), "74e244d9431bb38e953170750a632eb77298605b65d4ed56f676c79051e641f3");
}

// This value too comes from hashlib.
TEST(PageHasher, PackedPagesHaveKeysOfTheirOwn) {
  EXPECT_EQ(FirstKey(Must(Hasher().WithPackedPages(1))).ToHex(),
            "a8a46c2b04fc28e884dde79652f825a8fd0339018abc830e06c9dd68ae2f6413");
  EXPECT_NE(FirstKey(Must(Hasher().WithPackedPages(1))),
            FirstKey(Must(Hasher().WithPackedPages())));
  EXPECT_TRUE(IsInvalid(Hasher().WithPackedPages(-1), {"group"}));
}

TEST(PageHasher, EveryPartOfTheIdentityChangesTheKey) {
  std::vector<PageKey> keys;
  for (const ModelIdentity& identity :
       std::vector<ModelIdentity>{{},
                                  {.model = "ab"},
                                  {.weights_version = "ab"},
                                  {.model = "a", .weights_version = "b"},
                                  {.ranks = 2},
                                  {.ranks = 4},
                                  {.rank = 1, .ranks = 2},
                                  {.first_layer = 1}}) {
    keys.push_back(FirstKey(Hasher(identity)));
  }
  for (const RequestScope& scope : std::vector<RequestScope>{{.adapter = "ab"},
                                                             {.salt = "ab"},
                                                             {.adapter = "a", .salt = "b"},
                                                             {.salt = std::string(1, '\0')},
                                                             {.media = {{"x", 0, 4}}},
                                                             {.media = {{"x", 1, 4}}},
                                                             {.media = {{"x", 0, 5}}}}) {
    keys.push_back(FirstKey(Hasher(), scope));
  }
  for (const DType dtype : {DType::kFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    keys.push_back(
        FirstKey(Hasher({}, {.layers = 1, .kv_heads = 2, .head_dim = 8, .dtype = dtype})));
  }
  for (const MhaShape& shape : std::vector<MhaShape>{
           {.layers = 2, .kv_heads = 2, .head_dim = 8},
           {.layers = 1, .kv_heads = 1, .head_dim = 16},
           {.layers = 1, .kv_heads = 2, .head_dim = 8, .value_head_dim = 16},
           {.layers = 1, .kv_heads = 2, .head_dim = 8, .layout = DeviceLayout::kHeadMajor},
           {.layers = 1, .kv_heads = 2, .head_dim = 8, .layout = DeviceLayout::kBlocked}}) {
    keys.push_back(FirstKey(Hasher({}, shape)));
  }
  const KvGeometry scaled = Must(Must(KvGeometry::Mha(kShape)).WithSidePlanes({{0, 64}}));
  keys.push_back(FirstKey(Must(PageHasher::Create({}, scaled))));
  EXPECT_EQ(std::set(keys.begin(), keys.end()).size(), keys.size());
}

TEST(PageHasher, MlaKeysAreEqualOnAllRanks) {
  const KvGeometry mla = Must(KvGeometry::Mla({.layers = 2}));
  EXPECT_EQ(FirstKey(Must(PageHasher::Create({.rank = 3, .ranks = 8}, mla))),
            FirstKey(Must(PageHasher::Create({}, mla))));
}

TEST(PageHasher, ATokenChangesItsPageAndAllLaterOnes) {
  std::vector<Token> tokens = Count(48);
  const auto before = Must(Hasher().Keys(tokens));
  tokens[31] ^= 1 << 30;
  const auto after = Must(Hasher().Keys(tokens));
  EXPECT_EQ(before[0], after[0]);
  EXPECT_NE(before[1], after[1]);
  EXPECT_NE(before[2], after[2]);
}

TEST(PageHasher, ExtendingTokenByTokenGivesTheSameKeys) {
  const RequestScope scope = {.salt = "s", .media = {{"x", 3, 20}, {"y", 32, 1}, {"z", 47, 9}}};
  std::vector<PageKey> keys;
  for (int size = 0; size <= 70; ++size) ASSERT_OK(Hasher().Extend(Count(size), scope, keys));
  EXPECT_EQ(keys, Must(Hasher().Keys(Count(70), scope)));
}

TEST(PageHasher, AnEnginesDigestsStandInForTokens) {
  const std::vector<Token> tokens = Count(16);
  const std::string same_bytes(reinterpret_cast<const char*>(tokens.data()), 64);
  const auto keys = Must(Hasher().KeysFromDigests({same_bytes, "b"}));
  ASSERT_EQ(keys.size(), 2);
  EXPECT_NE(keys[0], FirstKey(Hasher()));
  EXPECT_EQ(keys[0], Must(Hasher().KeysFromDigests({same_bytes}))[0]);
  EXPECT_NE(keys[1], Must(Hasher().KeysFromDigests({"a", "b"}))[1]);
  EXPECT_NE(keys[0], Must(Hasher({.model = "m"}).KeysFromDigests({same_bytes}))[0]);
}

TEST(PageHasher, NamesBadInput) {
  EXPECT_TRUE(IsInvalid(PageHasher::Create({.rank = 2, .ranks = 2}, Must(KvGeometry::Mha(kShape))),
                        {"rank is 2"}));
  EXPECT_TRUE(IsInvalid(Hasher().Keys(Count(4), {.media = {{"x", 0, 4}, {"y", 3, 1}}}),
                        {"media[1].position is 3"}));
  EXPECT_TRUE(IsInvalid(Hasher().Keys(Count(4), {.media = {{"", 0, 4}}}), {"media[0].digest"}));
  EXPECT_TRUE(IsInvalid(Hasher().KeysFromDigests({"a", ""}), {"digests[1]"}));
}

}  // namespace
}  // namespace kvtier::test
