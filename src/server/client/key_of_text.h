#pragma once

#include <openssl/sha.h>

#include <string_view>

#include "kvtier/page_key.h"

namespace kvtier::internal {

inline PageKey KeyOfText(std::string_view text) {
  PageKey key;
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), key.bytes.data());
  return key;
}

}  // namespace kvtier::internal
