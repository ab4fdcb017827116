#include "kvtier/page_key.h"

#include "absl/strings/escaping.h"

namespace kvtier {

std::string PageKey::ToHex() const {
  return absl::BytesToHexString({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
}

}  // namespace kvtier
