#include "cache/partings.h"

#include <cstring>
#include <utility>

namespace kvtier::internal {
namespace {

constexpr size_t kRememberedPages = 1 << 20;

}  // namespace

int64_t Partings::Record(absl::Span<const PageKey> keys) {
  tags_.resize(kRememberedPages);
  int64_t seen = 0;
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    uint32_t words[2];
    std::memcpy(words, keys[i].bytes.data(), sizeof words);
    if (std::exchange(tags_[words[0] % kRememberedPages], words[1]) == words[1]) seen = i + 1;
  }
  return seen;
}

}  // namespace kvtier::internal
