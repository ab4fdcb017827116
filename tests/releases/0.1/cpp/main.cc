// A program written against release 0.1.
//
//   PROGRAM DATA           runs the checks
//   PROGRAM DATA --write   is how the release made DATA/keys.txt, DATA/disk and the Valkey values
//
// $SCRATCH is an empty folder. $OPEN_SERVER is HOST:PORT of a server that has run DATA/valkey.resp.
// $LOCKED_SERVER has the password "secret", and a user "engine" with the password "p@ss/word".
// Without these two, Valkey is left out.

#include <cstdlib>
#include <iostream>
#include <numeric>

#include "program.h"

namespace release {

void Check(bool holds, const std::string& what, const char* file, int line) {
  if (holds) return;
  std::cerr << file << ":" << line << ": failed: " << what << "\n";
  std::_Exit(1);
}

std::string Scratch(const std::string& name) {
  const char* folder = std::getenv("SCRATCH");
  CHECK(folder != nullptr);
  return std::string(folder) + "/" + name;
}

std::string Server(const char* variable) {
  const char* address = std::getenv(variable);
  return address == nullptr ? "" : address;
}

std::vector<Token> Count(Token first, int tokens) {
  std::vector<Token> ids(tokens);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

Sequence Serve(const KvCache& cache, Prefix prefix, const std::vector<Token>& prompt) {
  const DevicePool& pool = cache.device_pool();
  const KvGeometry& geometry = pool.geometry();
  const Stream stream;
  Sequence sequence = Must(cache.Begin(std::move(prefix)));
  const int64_t todo = static_cast<int64_t>(prompt.size()) - sequence.cached_tokens();
  const Step step = Must(cache.Prepare({{sequence, todo}}, stream));
  std::vector<PageId> table(step.max_pages());
  Must(step.FillPageTables(absl::MakeSpan(table), step.max_pages()));
  for (int layer = 0; layer < geometry.layers(); ++layer) Must(step.WaitLayer(layer, stream));
  Must(pool.device().Synchronize(stream));

  int64_t wrong_bytes = 0;
  for (size_t page = 0; page < table.size(); ++page) {
    const int64_t position = page * geometry.page_size();
    for (size_t plane = 0; plane < geometry.planes().size(); ++plane) {
      std::byte* bytes = pool.planes()[plane].At(table[page]);
      for (int64_t i = 0; i < geometry.planes()[plane].page_bytes; ++i) {
        const auto byte = static_cast<std::byte>((prompt[position] + 31 * plane + i) % 251);
        if (position < sequence.cached_tokens()) {
          wrong_bytes += bytes[i] != byte;
        } else {
          bytes[i] = byte;
        }
      }
    }
  }
  CHECK(wrong_bytes == 0);
  Must(step.Commit(stream));
  return sequence;
}

}  // namespace release

int main(int argc, char** argv) {
  CHECK(argc == 2 || (argc == 3 && std::string(argv[2]) == "--write"));
  if (argc == 3) {
    release::WriteWhatIsStored(argv[1]);
    return 0;
  }
  release::UseDevicesAndPools();
  release::UseTransfers();
  release::UseCacheOps();
  release::UseKeysAndIndex();
  release::UseCache();
  release::UseStores();
  release::ReadWhatWasStored(argv[1]);
}
