#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kvtier/geometry.h"
#include "kvtier/model_geometry.h"
#include "kvtier/page_key.h"

namespace kvtier {

using Token = int32_t;

// Whose KV a page holds. Strings may hold any bytes.
struct ModelIdentity {
  std::string model{};
  std::string weights_version{};
  // The tensor-parallel shard. An MLA geometry ignores it: its pages are equal on all ranks.
  int rank = 0;
  int ranks = 1;
  // The model's layer that is the geometry's layer 0, under pipeline parallelism.
  int first_layer = 0;
};

// An image or a sound, for which the tokens from `position` on are only placeholders.
struct Media {
  std::string digest{};
  int64_t position = 0;
  int64_t tokens = 0;
};

// What, besides its tokens, decides a request's KV or who may share it.
struct RequestScope {
  // A digest or version of the adapter's content, not its name. Empty for none.
  std::string adapter{};
  // Only requests with equal salts share pages.
  std::string salt{};
  // By ascending position, without overlap. Pages before an item's first do not depend on it.
  std::vector<Media> media{};
};

// Derives page keys, equal in every process and on every machine. An immutable value, which any
// thread may use. It keeps none of its arguments.
//
// A key is the SHA-256 of a list of fields. A field is a tag byte, the value's length as a number,
// and the value. Numbers are little-endian and have 64 bits, but tokens have 32. An enumerator is
// its position in its enum, from 0. The fields, in order:
//
//   geometry  K "kvtier page key 1"; M model; V weights version; Y DTypeName;
//             G page size, first layer;
//             for each plane, L layer, bytes a page, token rows (0 or 1), role;
//             for MHA, H KV heads, head size, layout;
//             for MLA, C latent size, rotary size; otherwise N rank, ranks
//   model     With one full group, its geometry's hash. Otherwise, for each group:
//             O its geometry's hash; Q kind, window; an E for each of its model layers
//   packed    For each packed group, ascending, the model's hash becomes that of:
//             K "kvtier packed page 1"; O the hash so far; U the group's index
//   request   R the model's hash; A adapter; S salt
//   page      P the previous page's key, or the request's hash;
//             T the page's tokens, or D the engine's own digest;
//             for each media item that starts in the page, I digest and W position, tokens
//
// A page has the same key in every layer group. In a store, the key's last byte is XORed with the
// group's index.
class PageHasher {
 public:
  static absl::StatusOr<PageHasher> Create(const ModelIdentity& identity,
                                           const KvGeometry& geometry);
  // The keys of all its groups. With one full group they are those of that group's geometry.
  static absl::StatusOr<PageHasher> Create(const ModelIdentity& identity,
                                           const ModelGeometry& model);

  // The keys for when the host pages of that layer group are in HostLayout::kPacked. They never
  // equal this hasher's. KvCache applies it for each of its packed groups, in ascending order.
  absl::StatusOr<PageHasher> WithPackedPages(int group = 0) const;

  // One key for each full page of a request's `tokens`.
  absl::StatusOr<std::vector<PageKey>> Keys(absl::Span<const Token> tokens,
                                            const RequestScope& scope = {}) const;
  // The same from an engine's own digest of each page. These never equal keys made from tokens.
  absl::StatusOr<std::vector<PageKey>> KeysFromDigests(absl::Span<const std::string> digests,
                                                       const RequestScope& scope = {}) const;
  // Adds the keys that `keys` lacks, for a request that has grown since they were derived.
  absl::Status Extend(absl::Span<const Token> tokens, const RequestScope& scope,
                      std::vector<PageKey>& keys) const;

 private:
  PageHasher(const PageKey& root, int page_size) : root_(root), page_size_(page_size) {}

  PageKey root_;
  int page_size_;
};

}  // namespace kvtier
