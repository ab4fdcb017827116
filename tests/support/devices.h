#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvtier/device.h"
#include "support/status_matchers.h"

namespace kvtier::test {

// A CPU device of its own, with a thread for each stream.
Device FreshCpuDevice();
// A CPU device that runs queued work only when someone waits or polls, in an order drawn from
// `seed`. A test on it must wait through the library, not for a side effect of a callback.
Device SeededDevice(uint64_t seed);

// A fixture whose tests run on "cpu", "seeded" and the first two GPUs, skipping those that are
// absent. Derive a suite from it, write TEST_P, and add KVTIER_TEST_ON_EACH_DEVICE(Suite).
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  const Device& device() const { return *device_; }
  Stream stream() const { return stream_; }
  bool is_seeded() const { return GetParam() == "seeded"; }

 private:
  std::optional<Device> device_;
  OwnedStream stream_;
};

#define KVTIER_TEST_ON_EACH_DEVICE(Suite)                                                   \
  INSTANTIATE_TEST_SUITE_P(On, Suite, ::testing::Values("cpu", "seeded", "cuda0", "cuda1"), \
                           [](const auto& info) { return info.param; })

using Bytes = std::vector<uint8_t>;

Bytes RandomBytes(int64_t size, uint64_t seed);
// Copy on `stream` and wait for it, but for no other stream.
Bytes Download(const Device& device, const void* source, int64_t size, Stream stream);
void Upload(const Device& device, void* destination, const void* source, int64_t size,
            Stream stream);

template <typename T>
Buffer ToDevice(const Device& device, const std::vector<T>& values, Stream stream) {
  Buffer buffer = Must(device.Allocate(values.empty() ? 1 : values.size() * sizeof(T)));
  Upload(device, buffer.data(), values.data(), values.size() * sizeof(T), stream);
  return buffer;
}

// For EXPECT_TRUE; names the first difference.
::testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected);

}  // namespace kvtier::test
