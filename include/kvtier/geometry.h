#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

namespace kvtier {

enum class DType { kFloat32, kFloat16, kBFloat16, kFloat8E4M3, kFloat8E5M2 };

int DTypeBytes(DType dtype);
// A static string, such as "bf16".
const char* DTypeName(DType dtype);

// The order of one page of K or V, for P tokens and H heads of D elements.
enum class DeviceLayout {
  kTokenMajor,  // [P][H][D]
  kHeadMajor,   // [H][P][D]
  kBlocked,     // K is [H][D/x][P][x], where x elements make 16 bytes; V is [H][D][P]
};

enum class PlaneRole { kKey, kValue, kLatent, kOther };

// One kind of data of one layer: K, V, an MLA latent, a block of fp8 scales.
struct PlaneSpec {
  int layer = 0;
  int64_t page_bytes = 0;
  // True if a page is `page_size` equal rows, one for each token. Otherwise its order is the
  // engine's business, and it moves only as a whole.
  bool token_rows = false;
  PlaneRole role = PlaneRole::kOther;

  bool operator==(const PlaneSpec&) const = default;
};

// Where a plane lies: a token's row is at `base + page * page_stride + token * token_stride`, in
// bytes. A plane without token rows has contiguous pages, whatever `token_stride` says.
struct PlaneView {
  std::byte* base = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;

  std::byte* At(int64_t page, int64_t token = 0) const {
    return base + page * page_stride + token * token_stride;
  }
};

// Multi-head or grouped-query attention, as one rank holds it.
struct MhaShape {
  int layers = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int value_head_dim = 0;  // 0 means `head_dim`
  DType dtype = DType::kBFloat16;
  int page_size = 16;
  DeviceLayout layout = DeviceLayout::kTokenMajor;

  bool operator==(const MhaShape&) const = default;
};

// Multi-head latent attention: a row is the latent followed by the rotary part.
struct MlaShape {
  int layers = 0;
  int latent_dim = 512;
  int rope_dim = 64;
  DType dtype = DType::kBFloat16;
  int page_size = 16;

  bool operator==(const MlaShape&) const = default;
};

// What one page holds. An immutable value, which any thread may read.
class KvGeometry {
 public:
  static constexpr int kMaxPlanes = 4096;
  static constexpr int kMaxPageSize = 1 << 16;
  static constexpr int64_t kMaxPageBytes = int64_t{1} << 34;

  static absl::StatusOr<KvGeometry> Mha(const MhaShape& shape);
  static absl::StatusOr<KvGeometry> Mla(const MlaShape& shape);
  // Any other list. Layers count from 0, and each needs a plane.
  static absl::StatusOr<KvGeometry> FromPlanes(std::vector<PlaneSpec> planes, DType dtype,
                                               int page_size);

  // A copy with more planes, such as fp8 scales. Each follows the planes that its layer has.
  absl::StatusOr<KvGeometry> WithSidePlanes(absl::Span<const PlaneSpec> side_planes) const;

  // Ordered by layer, and within a layer as given: K before V.
  absl::Span<const PlaneSpec> planes() const { return planes_; }
  int layers() const { return planes_.back().layer + 1; }
  int page_size() const { return page_size_; }
  DType dtype() const { return dtype_; }
  // All planes of all layers.
  int64_t page_bytes() const { return page_bytes_; }
  // The shape that this geometry was made from, if any.
  const std::optional<MhaShape>& mha() const { return mha_; }
  const std::optional<MlaShape>& mla() const { return mla_; }

  // A short description for messages.
  std::string ToString() const;

  bool operator==(const KvGeometry&) const = default;

 private:
  KvGeometry() = default;

  std::vector<PlaneSpec> planes_;
  DType dtype_ = DType::kBFloat16;
  int page_size_ = 0;
  int64_t page_bytes_ = 0;
  std::optional<MhaShape> mha_;
  std::optional<MlaShape> mla_;
};

}  // namespace kvtier
