// The keys that the release derived, and the pages that its KvCache stored.

#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "kvtier/kv_cache.h"
#include "kvtier/stores.h"
#include "program.h"

namespace release {
namespace {

struct Request {
  std::string name;
  KvGeometry geometry;
  ModelIdentity identity = {.model = "model"};
  RequestScope scope = {};
  int pages = 3;

  std::vector<Token> Prompt() const { return Count(1000, Tokens() + 1); }
  int Tokens() const { return pages * geometry.page_size(); }
};

// Most pages take 512 bytes, so that they share a segment of the disk store.
std::vector<Request> Requests() {
  const auto mha = [](const MhaShape& shape) { return Must(KvGeometry::Mha(shape)); };
  const KvGeometry plain = mha({2, 2, 8, 0, DType::kBFloat16, 4});
  const KvGeometry mla = Must(KvGeometry::Mla({2, 24, 8, DType::kBFloat16, 4}));
  const KvGeometry fp8 = mha({2, 1, 16, 0, DType::kFloat8E4M3, 4});
  const std::string binary("\0\xff\n", 3);
  return {
      {"mha", plain},
      {"float32", mha({2, 1, 8, 0, DType::kFloat32, 4})},
      {"float16", mha({2, 2, 8, 0, DType::kFloat16, 4})},
      {"e4m3", mha({2, 2, 16, 0, DType::kFloat8E4M3, 4})},
      {"e5m2", mha({2, 2, 16, 0, DType::kFloat8E5M2, 4})},
      {"head-major", mha({2, 2, 8, 0, DType::kBFloat16, 4, DeviceLayout::kHeadMajor})},
      {"blocked", mha({2, 2, 8, 0, DType::kBFloat16, 4, DeviceLayout::kBlocked})},
      {"wide-values", mha({2, 1, 8, 24, DType::kBFloat16, 4})},
      {"one-token-pages", mha({2, 8, 8, 0, DType::kBFloat16, 1})},
      {"mla", mla},
      {"mla-rank", mla, {"other", "", 3, 8}},
      {"side-planes", Must(fp8.WithSidePlanes({{1, 64, true}, {0, 192}}))},
      {"mla-side-plane", Must(mla.WithSidePlanes({{1, 20, true}})), {"model", "", 1, 2}},
      {"listed-planes", Must(KvGeometry::FromPlanes({{0, 128, true, PlaneRole::kLatent}, {1, 384}},
                                                    DType::kFloat16, 4))},
      {"rank", plain, {"model", "", 1, 2}},
      {"stage", plain, {"model", "", 0, 1, 40}},
      {"version", plain, {"model", "v2"}},
      {"adapter", plain, {"model"}, {.adapter = "adapter"}},
      {"salt", plain, {"model"}, {.salt = "salt"}},
      {"media", plain, {"model"}, {.media = {{"image", 1, 2}, {"sound", 3, 4}, {"film", 8, 90}}}},
      {"binary", plain, {binary, binary}, {binary, binary, {{binary, 0, 1}}}},
      // The host pool pads such a page, and the disk reads it directly.
      {"large", Must(mha({2, 2, 256}).WithSidePlanes({{1, 100}})), {"model"}, {}, 1},
  };
}

// A line for each request: its name, its last page's key, and that of two digests.
std::string KeyTable() {
  std::string table;
  for (const Request& request : Requests()) {
    const PageHasher hasher = Must(PageHasher::Create(request.identity, request.geometry));
    const std::vector<std::string> digests = {"a", std::string(40, '\xfe')};
    table += request.name + " " +
             Must(hasher.Keys(request.Prompt(), request.scope)).back().ToHex() + " " +
             Must(hasher.KeysFromDigests(digests, request.scope)).back().ToHex() + "\n";
  }
  const PageHasher unnamed = Must(PageHasher::Create({}, Requests()[0].geometry));
  return table + "extremes " + Must(unnamed.Keys({INT32_MIN, -1, 0, INT32_MAX})).at(0).ToHex() +
         "\n";
}

// Serves each request in a new cache.
void ServeAll(const std::string& url, bool stored_before) {
  const std::shared_ptr<PageStore> store = Must(OpenStore(url));
  for (const Request& request : Requests()) {
    const DevicePool gpu =
        Must(DevicePool::Create(Must(Device::Open("cpu")), request.geometry, {.pages = 4}));
    const KvCache cache = Must(KvCache::Create(gpu, Must(HostPool::Create(gpu, {.pages = 16})),
                                               {.identity = request.identity,
                                                .transfer = {.staging_bytes = kMiB},
                                                .storage = {.store = store}}));
    const std::vector<Token> prompt = request.Prompt();
    const Prefetch prefetch = Must(cache.StartPrefetch(prompt, request.scope));
    const Hit hit = Serve(cache, Must(prefetch.Take(absl::InfiniteDuration())), prompt).hit();
    Check(hit.storage_tokens == (stored_before ? request.Tokens() : 0),
          url + " gave " + std::to_string(hit.storage_tokens) + " of the " +
              std::to_string(request.Tokens()) + " tokens of " + request.name);
    Must(cache.Drain());
  }
}

}  // namespace

void ReadWhatWasStored(const std::string& data) {
  std::ostringstream kept;
  kept << std::ifstream(data + "/keys.txt").rdbuf();
  const std::string derived = KeyTable();
  Check(derived == kept.str(), "these are not the keys in keys.txt:\n" + derived);

  // Twice, so that a release that converts a store must also read the result.
  std::filesystem::copy(data + "/disk", Scratch("stored"));
  const std::string server = Server("OPEN_SERVER");
  for (int opening = 0; opening < 2; ++opening) {
    ServeAll("file://" + Scratch("stored?size=1MiB"), true);
    if (!server.empty()) ServeAll("redis://" + server, true);
  }
}

void WriteWhatIsStored(const std::string& data) {
  std::ofstream(data + "/keys.txt") << KeyTable();
  ServeAll("file://" + data + "/disk?size=1MiB", false);
  ServeAll("redis://" + Server("OPEN_SERVER"), false);
}

}  // namespace release
