#include "kvtier/page_hasher.h"

#include <openssl/evp.h>

#include <bit>
#include <limits>
#include <memory>
#include <string_view>

#include "core/status.h"

// The header specifies these bytes. Stored pages outlive a build, so they must never change.
namespace kvtier {
namespace {

using internal::CheckRange;

static_assert(std::endian::native == std::endian::little, "numbers are hashed as they lie");

constexpr int64_t kMaxInt = std::numeric_limits<int32_t>::max();

// Hashes one list of fields after another.
class FieldHasher {
 public:
  void AddBytes(char tag, const void* data, uint64_t size) {
    message_.push_back(tag);
    message_.append(reinterpret_cast<const char*>(&size), sizeof size);
    message_.append(static_cast<const char*>(data), size);
  }
  void Add(char tag, std::string_view text) { AddBytes(tag, text.data(), text.size()); }
  void Add(char tag, const PageKey& key) { AddBytes(tag, key.bytes.data(), PageKey::kBytes); }
  void Add(char tag, std::initializer_list<int64_t> numbers) {
    AddBytes(tag, numbers.begin(), numbers.size() * sizeof(int64_t));
  }

  // Ends the list.
  absl::Status Finish(PageKey& key) {
    static const EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
    const bool ok = sha256 != nullptr && context_ != nullptr &&
                    EVP_DigestInit_ex2(context_.get(), sha256, nullptr) == 1 &&
                    EVP_DigestUpdate(context_.get(), message_.data(), message_.size()) == 1 &&
                    EVP_DigestFinal_ex(context_.get(), key.bytes.data(), nullptr) == 1;
    message_.clear();
    return ok ? absl::OkStatus() : absl::InternalError("OpenSSL could not compute SHA-256");
  }

 private:
  std::string message_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free};
};

absl::Status CheckMedia(absl::Span<const Media> media) {
  int64_t end = 0;
  for (size_t i = 0; i < media.size(); ++i) {
    const std::string name = absl::StrCat("media[", i, "]");
    KVTIER_RETURN_IF_ERROR(CheckRange(name + ".position", media[i].position, end, kMaxInt));
    KVTIER_RETURN_IF_ERROR(CheckRange(name + ".tokens", media[i].tokens, 1, kMaxInt));
    if (media[i].digest.empty()) return internal::InvalidArgument(name, ".digest is empty");
    end = media[i].position + media[i].tokens;
  }
  return absl::OkStatus();
}

// Extends `keys` to `pages`. `add_content(hasher, page)` adds the field that stands for a page.
template <typename AddContent>
absl::Status ExtendChain(const PageKey& root, int64_t page_size, const RequestScope& scope,
                         int64_t pages, AddContent add_content, std::vector<PageKey>& keys) {
  KVTIER_RETURN_IF_ERROR(CheckMedia(scope.media));
  if (std::ssize(keys) >= pages) return absl::OkStatus();
  FieldHasher hasher;
  PageKey key;
  if (keys.empty()) {
    keys.reserve(pages);
    hasher.Add('R', root);
    hasher.Add('A', scope.adapter);
    hasher.Add('S', scope.salt);
    KVTIER_RETURN_IF_ERROR(hasher.Finish(key));
  } else {
    key = keys.back();
  }
  auto media = scope.media.begin();
  for (int64_t page = std::ssize(keys); page < pages; ++page) {
    hasher.Add('P', key);
    add_content(hasher, page);
    for (; media != scope.media.end() && media->position < (page + 1) * page_size; ++media) {
      if (media->position < page * page_size) continue;
      hasher.Add('I', media->digest);
      hasher.Add('W', {media->position, media->tokens});
    }
    KVTIER_RETURN_IF_ERROR(hasher.Finish(key));
    keys.push_back(key);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PageHasher> PageHasher::Create(const ModelIdentity& identity,
                                              const KvGeometry& geometry) {
  KVTIER_RETURN_IF_ERROR(CheckRange("ranks", identity.ranks, 1, kMaxInt));
  KVTIER_RETURN_IF_ERROR(CheckRange("rank", identity.rank, 0, identity.ranks - 1));
  KVTIER_RETURN_IF_ERROR(CheckRange("first_layer", identity.first_layer, 0, kMaxInt));
  FieldHasher hasher;
  hasher.Add('K', "kvtier page key 1");
  hasher.Add('M', identity.model);
  hasher.Add('V', identity.weights_version);
  hasher.Add('Y', DTypeName(geometry.dtype()));
  hasher.Add('G', {geometry.page_size(), identity.first_layer});
  for (const PlaneSpec& plane : geometry.planes()) {
    hasher.Add('L', {plane.layer, plane.page_bytes, plane.token_rows ? 1 : 0,
                     static_cast<int64_t>(plane.role)});
  }
  if (const auto& mha = geometry.mha()) {
    // The planes' sizes give the width of V.
    hasher.Add('H', {mha->kv_heads, mha->head_dim, static_cast<int64_t>(mha->layout)});
  }
  if (const auto& mla = geometry.mla()) {
    hasher.Add('C', {mla->latent_dim, mla->rope_dim});
  } else {
    hasher.Add('N', {identity.rank, identity.ranks});
  }
  PageKey root;
  KVTIER_RETURN_IF_ERROR(hasher.Finish(root));
  return PageHasher(root, geometry.page_size());
}

absl::StatusOr<PageHasher> PageHasher::Create(const ModelIdentity& identity,
                                              const ModelGeometry& model) {
  FieldHasher hasher;
  for (const LayerGroup& group : model.groups()) {
    KVTIER_ASSIGN_OR_RETURN(const PageHasher own, Create(identity, group.geometry));
    if (model.groups().size() == 1 && group.kind == GroupKind::kFull) return own;
    hasher.Add('O', own.root_);
    hasher.Add('Q', {static_cast<int64_t>(group.kind), group.window});
    for (const int layer : group.layers) hasher.Add('E', {layer});
  }
  PageKey root;
  KVTIER_RETURN_IF_ERROR(hasher.Finish(root));
  return PageHasher(root, model.page_size());
}

absl::StatusOr<PageHasher> PageHasher::WithPackedPages(int group) const {
  KVTIER_RETURN_IF_ERROR(CheckRange("group", group, 0, kMaxInt));
  FieldHasher hasher;
  hasher.Add('K', "kvtier packed page 1");
  hasher.Add('O', root_);
  hasher.Add('U', {group});
  PageKey root;
  KVTIER_RETURN_IF_ERROR(hasher.Finish(root));
  return PageHasher(root, page_size_);
}

absl::StatusOr<std::vector<PageKey>> PageHasher::Keys(absl::Span<const Token> tokens,
                                                      const RequestScope& scope) const {
  std::vector<PageKey> keys;
  KVTIER_RETURN_IF_ERROR(Extend(tokens, scope, keys));
  return keys;
}

absl::StatusOr<std::vector<PageKey>> PageHasher::KeysFromDigests(
    absl::Span<const std::string> digests, const RequestScope& scope) const {
  for (size_t i = 0; i < digests.size(); ++i) {
    if (digests[i].empty()) return internal::InvalidArgument("digests[", i, "] is empty");
  }
  std::vector<PageKey> keys;
  const auto add = [&](FieldHasher& hasher, int64_t page) { hasher.Add('D', digests[page]); };
  KVTIER_RETURN_IF_ERROR(ExtendChain(root_, page_size_, scope, std::ssize(digests), add, keys));
  return keys;
}

absl::Status PageHasher::Extend(absl::Span<const Token> tokens, const RequestScope& scope,
                                std::vector<PageKey>& keys) const {
  const auto add = [&](FieldHasher& hasher, int64_t page) {
    hasher.AddBytes('T', &tokens[page * page_size_], page_size_ * sizeof(Token));
  };
  return ExtendChain(root_, page_size_, scope, std::ssize(tokens) / page_size_, add, keys);
}

}  // namespace kvtier
