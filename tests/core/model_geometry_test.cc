#include "kvtier/model_geometry.h"

#include <vector>

#include "kvtier/page_hasher.h"
#include "kvtier/types.h"
#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

using ::testing::ElementsAre;

KvGeometry LayersOf(int layers, int page_size = 16) {
  return Must(
      KvGeometry::Mha({.layers = layers, .kv_heads = 2, .head_dim = 64, .page_size = page_size}));
}

TEST(ModelGeometry, LayersMayShareHaveNoPagesOrBeInTwoGroups) {
  const KvGeometry state = Must(KvGeometry::FromPlanes({{0, 100}}, DType::kFloat32, 16));
  const ModelGeometry model = Must(ModelGeometry::Create(
      {{.geometry = LayersOf(2), .layers = {0, 2}}, {state, GroupKind::kRecurrent}},
      {{4, 3}, {3, 2}}, 6));
  EXPECT_THAT(model.PlacesOf(0), ElementsAre(LayerPlace{0, 0}, LayerPlace{1, 0}));
  for (const int layer : {2, 3, 4})
    EXPECT_THAT(model.PlacesOf(layer), ElementsAre(LayerPlace{0, 1}));
  for (const int layer : {-1, 1, 5, 6}) EXPECT_TRUE(model.PlacesOf(layer).empty());
}

TEST(ModelGeometry, RefusesWhatNoModelHas) {
  const auto create = [](LayerGroup second, std::vector<SharedLayer> shared = {}) {
    return ModelGeometry::Create({{LayersOf(1)}, std::move(second)}, std::move(shared), 4);
  };
  EXPECT_TRUE(IsInvalid(ModelGeometry::Create({}), {"groups"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(1, 32)}), {"groups[1]", "32", "16"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(1), GroupKind::kWindow}), {"window", "0"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(1), GroupKind::kFull, 64}), {"window", "full"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(1), GroupKind::kRecurrent}), {"token rows"}));
  EXPECT_TRUE(IsInvalid(create({.geometry = LayersOf(2), .layers = {1}}), {"names 1", "2"}));
  EXPECT_TRUE(IsInvalid(create({.geometry = LayersOf(2), .layers = {2, 2}}), {"layers[1]"}));
  EXPECT_TRUE(IsInvalid(create({.geometry = LayersOf(1), .layers = {4}}), {"layers[0]"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(2)}, {{1, 0}}), {"already"}));
  EXPECT_TRUE(IsInvalid(create({LayersOf(1)}, {{2, 1}}), {"no pages"}));
}

TEST(ModelGeometry, OneFullGroupHasTheKeysOfItsGeometry) {
  const auto keys = [](const auto& geometry) {
    return Must(Must(PageHasher::Create({.model = "m"}, geometry)).Keys(std::vector<Token>(40, 1)));
  };
  EXPECT_EQ(keys(Must(ModelGeometry::Create({{LayersOf(2)}}))), keys(LayersOf(2)));
  EXPECT_NE(keys(Must(ModelGeometry::Create({{LayersOf(2), GroupKind::kWindow, 64}}))),
            keys(LayersOf(2)));
}

TEST(ModelGeometry, ABudgetIsSpentSoThatTheGroupsFillUpTogether) {
  const KvGeometry state = Must(KvGeometry::FromPlanes({{0, kMiB}}, DType::kFloat32, 16));
  const ModelGeometry model = Must(ModelGeometry::Create(
      {{LayersOf(1)}, {LayersOf(5), GroupKind::kWindow, 1024}, {state, GroupKind::kRecurrent}}));
  const std::vector<GroupPages> pages = Must(model.Split({kGiB, 4 * kGiB, 8192}));
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
  for (int i = 0; i < 3; ++i) {
    device_bytes += pages[i].device * model.groups()[i].geometry.page_bytes();
    host_bytes += pages[i].host * model.groups()[i].geometry.page_bytes();
  }
  EXPECT_EQ(device_bytes, kGiB);
  EXPECT_EQ(host_bytes, 4 * kGiB);
  // Of 8,192 tokens each, with a step of 2,048.
  const int64_t running = pages[0].device / 512;
  EXPECT_NEAR((pages[1].device - 128) / 66.0, running, 1);
  EXPECT_NEAR(pages[2].device / 3.0, running, 1);
  const int64_t remembered = pages[0].host / 512;
  EXPECT_NEAR(pages[1].host / 128.0, remembered, 1);
  EXPECT_NEAR(pages[2].host / 2.0, remembered, 1);

  // Ten pages of each attention group, and three states.
  EXPECT_THAT(Must(model.Split({.device_bytes = 3 * kMiB + 480 * kKiB})),
              ElementsAre(GroupPages{10}, GroupPages{10}, GroupPages{3}));
  EXPECT_EQ(Must(model.Split({.host_bytes = kGiB}))[1].device, 0);
  EXPECT_TRUE(IsInvalid(model.Split({.device_bytes = kMiB}), {"device_bytes", "at least"}));
  EXPECT_TRUE(IsInvalid(model.Split({.host_bytes = -1}), {"host_bytes"}));
}

}  // namespace
}  // namespace kvtier::test
