// What the parts of the program share.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kvtier/kv_cache.h"

#define CHECK(...) ::release::Check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__)

namespace release {

// This program's own names hide any that a later release adds.
using namespace kvtier;  // NOLINT(google-build-using-namespace)

// Ends the program with status 1 unless `holds`.
void Check(bool holds, const std::string& what, const char* file = __builtin_FILE(),
           int line = __builtin_LINE());

inline void Must(const absl::Status& status, const char* file = __builtin_FILE(),
                 int line = __builtin_LINE()) {
  Check(status.ok(), status.ToString(), file, line);
}

template <typename T>
T Must(absl::StatusOr<T> result, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  Must(result.status(), file, line);
  return *std::move(result);
}

// A path in $SCRATCH.
std::string Scratch(const std::string& name);
// "HOST:PORT" from that variable, or empty.
std::string Server(const char* variable);

std::vector<Token> Count(Token first, int tokens);

// Computes the rest of `prompt` on the CPU device, and checks every byte of its cached pages.
Sequence Serve(const KvCache& cache, Prefix prefix, const std::vector<Token>& prompt);

void UseDevicesAndPools();
void UseTransfers();
void UseCacheOps();
void UseKeysAndIndex();
void UseCache();
void UseStores();

// `data` is the folder of that name.
void ReadWhatWasStored(const std::string& data);
void WriteWhatIsStored(const std::string& data);

}  // namespace release
