#include "kvtier/geometry.h"

#include "support/status_matchers.h"

namespace kvtier::test {
namespace {

TEST(Geometry, MhaHasKeyThenValueForEachLayer) {
  const KvGeometry geometry =
      Must(KvGeometry::Mha({.layers = 32, .kv_heads = 8, .head_dim = 128, .value_head_dim = 64}));
  EXPECT_EQ(geometry.layers(), 32);
  EXPECT_EQ(geometry.page_bytes(), 1572864);
  ASSERT_EQ(geometry.planes().size(), 64);
  EXPECT_EQ(geometry.planes()[2], (PlaneSpec{1, 32768, true, PlaneRole::kKey}));
  EXPECT_EQ(geometry.planes()[3], (PlaneSpec{1, 16384, true, PlaneRole::kValue}));
}

TEST(Geometry, MlaRowsFollowTheDtype) {
  for (const auto& [dtype, row] : {std::pair{DType::kFloat32, 2304},
                                   {DType::kFloat16, 1152},
                                   {DType::kBFloat16, 1152},
                                   {DType::kFloat8E4M3, 576},
                                   {DType::kFloat8E5M2, 576}}) {
    EXPECT_EQ(Must(KvGeometry::Mla({.layers = 61, .dtype = dtype, .page_size = 1})).page_bytes(),
              61 * row);
  }
}

TEST(Geometry, SidePlanesFollowTheirLayer) {
  const KvGeometry geometry =
      Must(Must(KvGeometry::Mla({.layers = 2})).WithSidePlanes({{.layer = 0, .page_bytes = 4}}));
  ASSERT_EQ(geometry.planes().size(), 3);
  EXPECT_EQ(geometry.planes()[1].page_bytes, 4);
  EXPECT_TRUE(geometry.mla().has_value());
  EXPECT_TRUE(IsInvalid(geometry.WithSidePlanes({{.layer = 2, .page_bytes = 4}}), {"layer is 2"}));
}

TEST(Geometry, RefusesZeroAndOverflowingSizesByName) {
  EXPECT_TRUE(IsInvalid(KvGeometry::Mha({.kv_heads = 1, .head_dim = 8}), {"layers is 0"}));
  EXPECT_TRUE(IsInvalid(KvGeometry::Mha({.layers = 1, .head_dim = 8}), {"kv_heads is 0"}));
  EXPECT_TRUE(IsInvalid(KvGeometry::Mla({.layers = 1, .page_size = -1}), {"page_size is -1"}));
  constexpr int kHuge = 1 << 20;
  EXPECT_TRUE(IsInvalid(KvGeometry::Mha({.layers = 2048,
                                         .kv_heads = kHuge,
                                         .head_dim = kHuge,
                                         .dtype = DType::kFloat32,
                                         .page_size = KvGeometry::kMaxPageSize}),
                        {"page_bytes"}));
  EXPECT_TRUE(
      IsInvalid(KvGeometry::Mha(
                    {.layers = 1, .kv_heads = 1, .head_dim = 36, .layout = DeviceLayout::kBlocked}),
                {"head_dim is 36", "multiple of 8"}));
  EXPECT_TRUE(IsInvalid(KvGeometry::FromPlanes({{.layer = 1, .page_bytes = 8}}, DType::kFloat16, 4),
                        {"layer 0 has no plane"}));
  EXPECT_TRUE(
      IsInvalid(KvGeometry::FromPlanes({{.page_bytes = 9, .token_rows = true}}, DType::kFloat16, 4),
                {"planes[0].page_bytes is 9"}));
}

}  // namespace
}  // namespace kvtier::test
