#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// What `kvtier store` shows; docs/storage.md is the manual. These functions take the URLs of
// OpenStore for a disk or Valkey, may be called from any thread, and block. They never create, lock
// or write to a store, and it may be in use meanwhile. No result or error repeats a password.
namespace kvtier {

struct StoreReport {
  struct Damage {
    std::string place;  // A file and a cell of it, or a name on the server.
    std::string cause;
  };

  std::string name;  // The URL without its login and options.
  std::string kind;  // "disk" or "valkey".
  int format_version = 0;
  // The servers' maxmemory. A disk does not record its cap, so there it is the URL's size.
  std::optional<int64_t> capacity_bytes;
  // The length of the files, or all the memory that the servers use.
  std::optional<int64_t> used_bytes;
  // How many pages there are of each size in bytes, without those found damaged.
  std::map<int64_t, int64_t> pages;
  // Values under a page's name that are not checked: records of a later format, and no strings.
  int64_t foreign_values = 0;
  // Pages and files found damaged, and the first 1,000 of them.
  int64_t damaged = 0;
  std::vector<Damage> damage;
};

// Reads and checks only the pages' headers. Damage is part of the report; an error means that there
// is no such store, or that it could not be read to its end.
absl::StatusOr<StoreReport> InspectStore(std::string_view url);

// The same, but reads every page and checks its checksum.
absl::StatusOr<StoreReport> VerifyStore(std::string_view url);

}  // namespace kvtier
