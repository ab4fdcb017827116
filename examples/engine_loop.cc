// An engine's loop over KvCache, one request at a time. The device holds one chat, so a chat that
// comes back is loaded from the host, layer by layer.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "kvtier/kv_cache.h"

namespace {

using kvtier::Token;

void Check(const absl::Status& status) {
  if (status.ok()) return;
  std::fprintf(stderr, "%s\n", status.ToString().c_str());
  std::exit(EXIT_FAILURE);
}

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// In place of a layer's kernels, which write K and V at `slots` and attend over `page_table`. This
// one only copies each token's id to the start of its K row.
void RunLayer(const kvtier::DevicePool& pool, int layer, const Token* tokens,
              const std::vector<int32_t>& slots,
              [[maybe_unused]] const std::vector<kvtier::PageId>& page_table,
              kvtier::Stream stream) {
  const kvtier::PlaneView keys = Check(pool.View(layer, kvtier::PlaneRole::kKey));
  const int page_size = pool.geometry().page_size();
  for (size_t i = 0; i < slots.size(); ++i) {
    std::byte* row = keys.At(slots[i] / page_size, slots[i] % page_size);
    Check(pool.device().Copy(row, &tokens[i], sizeof(Token), stream));
  }
}

// One forward pass over the tokens that have no KV yet. Returns the next token.
Token Forward(const kvtier::KvCache& cache, const kvtier::Sequence& sequence,
              const std::vector<Token>& tokens, kvtier::Stream stream) {
  const int64_t done = sequence.computed_tokens();
  // Takes device pages, and starts to load those that only the host has.
  const kvtier::Step step = Check(cache.Prepare({{sequence, std::ssize(tokens) - done}}, stream));

  std::vector<int32_t> slots(step.tokens());
  std::vector<kvtier::PageId> page_table(step.max_pages());
  Check(step.FillSlots(absl::MakeSpan(slots)));
  Check(step.FillPageTables(absl::MakeSpan(page_table), step.max_pages()));

  const kvtier::DevicePool& pool = cache.device_pool();
  for (int layer = 0; layer < pool.geometry().layers(); ++layer) {
    Check(step.WaitLayer(layer, stream));  // orders the stream, and does not block
    RunLayer(pool, layer, &tokens[done], slots, page_table, stream);
  }
  Check(step.Commit(stream));  // full pages become hits, and their backup starts

  Check(pool.device().Synchronize(stream));  // as reading the sampled token would
  return tokens.back() + 1;
}

// Answers `chat`, and appends the answer to it.
void Serve(const kvtier::KvCache& cache, const char* user, std::vector<Token>& chat,
           kvtier::Stream stream) {
  const kvtier::Sequence sequence = Check(cache.Begin(Check(cache.Match(chat))));
  const kvtier::Hit hit = sequence.hit();
  std::printf("%s: %zu prompt tokens, %d from the device, %d from the host\n", user, chat.size(),
              static_cast<int>(hit.device_tokens), static_cast<int>(hit.host_tokens));

  for (int generated = 0; generated < 20; ++generated) {
    chat.push_back(Forward(cache, sequence, chat, stream));
    Check(sequence.Append({chat.back()}));
  }
}  // Dropping the sequence ends the request. Its full pages stay cached.

std::vector<Token> Prompt(Token first) {
  std::vector<Token> tokens(100);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

}  // namespace

int main() {
  const auto geometry = Check(
      kvtier::KvGeometry::Mha({.layers = 4, .kv_heads = 8, .head_dim = 128, .page_size = 16}));
  const auto device = Check(kvtier::Device::Open("auto"));
  const auto stream = Check(device.CreateStream());
  const auto device_pool = Check(kvtier::DevicePool::Create(device, geometry, {.pages = 10}));
  const auto host_pool = Check(kvtier::HostPool::Create(device_pool, {.ratio = 4}));
  const auto cache =
      Check(kvtier::KvCache::Create(device_pool, host_pool, {.identity = {.model = "example"}}));

  std::vector<Token> first = Prompt(1000);
  std::vector<Token> second = Prompt(2000);
  Serve(cache, "chat 1", first, stream);
  Serve(cache, "chat 2", second, stream);
  Serve(cache, "chat 2", second, stream);
  Serve(cache, "chat 2", second, stream);
  Serve(cache, "chat 1", first, stream);
  Check(cache.Drain());
}
