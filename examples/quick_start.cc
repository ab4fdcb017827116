#include <iostream>
#include <vector>

#include "kvtier/kv_cache.h"

using namespace kvtier;

int main() {
  // value() ends the program on an error. An engine would check each status.
  auto geometry = KvGeometry::Mha({.layers = 4, .kv_heads = 8, .head_dim = 128}).value();
  auto device = Device::Open("auto").value();
  auto stream = device.CreateStream().value();
  auto gpu = DevicePool::Create(device, geometry, {.pages = 8}).value();
  auto host = HostPool::Create(gpu, {.ratio = 4}).value();
  auto cache = KvCache::Create(gpu, host, {.identity = {.model = "example"}}).value();

  for (Token topic : {1, 2, 1}) {  // the device has room for one prompt
    std::vector<Token> prompt(128, topic);
    Sequence sequence = cache.Begin(cache.Match(prompt).value()).value();
    std::cout << sequence.cached_tokens() << " cached tokens\n";  // 0, 0, then 112 from the host

    Step step = cache.Prepare({{sequence, 128 - sequence.cached_tokens()}}, stream).value();
    for (int layer = 0; layer < geometry.layers(); ++layer) {
      if (!step.WaitLayer(layer, stream).ok()) return 1;  // loads overlap earlier layers
      // Run the layer here, with the slots and page tables that `step` fills in.
    }
    if (!step.Commit(stream).ok()) return 1;  // full pages become hits, and their backup starts
  }
}
