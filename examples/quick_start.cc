#include <iostream>
#include <vector>

#include "kvtier/kv_cache.h"

int main() {
  // value() ends the program on an error. An engine would check each status.
  auto geometry = kvtier::KvGeometry::Mha({.layers = 4, .kv_heads = 8, .head_dim = 128}).value();
  auto device = kvtier::Device::Open("auto").value();
  auto stream = device.CreateStream().value();
  auto gpu = kvtier::DevicePool::Create(device, geometry, {.pages = 8}).value();
  auto host = kvtier::HostPool::Create(gpu, {.ratio = 4}).value();
  auto cache = kvtier::KvCache::Create(gpu, host, {.identity = {.model = "example"}}).value();

  for (int topic : {1, 2, 1}) {  // the device has room for one prompt
    std::vector<kvtier::Token> prompt(128, topic);
    auto sequence = cache.Begin(cache.Match(prompt).value()).value();
    std::cout << sequence.cached_tokens() << " cached tokens\n";  // 0, 0, then 112 from the host

    auto step = cache.Prepare({{sequence, 128 - sequence.cached_tokens()}}, stream).value();
    for (int layer = 0; layer < geometry.layers(); ++layer) {
      if (!step.WaitLayer(layer, stream).ok()) return 1;  // loads overlap earlier layers
      // Run the layer here, with the slots and page tables that `step` fills in.
    }
    if (!step.Commit(stream).ok()) return 1;  // full pages become hits, and their backup starts
  }
}
