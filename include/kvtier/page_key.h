#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>
#include <utility>

namespace kvtier {

// A page's name in every tier: a SHA-256 value that covers the page and all that precedes it.
// PageHasher derives them.
struct PageKey {
  static constexpr int kBytes = 32;

  std::array<uint8_t, kBytes> bytes{};

  // 64 lower-case digits.
  std::string ToHex() const;

  bool operator==(const PageKey&) const = default;
  // NOLINTNEXTLINE(modernize-use-nullptr): it mistakes the implicit comparison with 0.
  auto operator<=>(const PageKey&) const = default;

  template <typename State>
  friend State AbslHashValue(State state, const PageKey& key) {
    return State::combine_contiguous(std::move(state), key.bytes.data(), kBytes);
  }
};

}  // namespace kvtier
