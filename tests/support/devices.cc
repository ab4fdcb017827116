#include "support/devices.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <random>

#include "core/access.h"
#include "runtime/cpu/cpu_backend.h"

namespace kvtier::test {
namespace {

// With CUDA's default of 8 hardware queues, a held stream can hold up an unrelated one.
const int kManyHardwareQueues = setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);

Device CpuDevice(std::optional<uint64_t> seed) {
  return internal::Access::Make<Device>(std::make_shared<internal::CpuBackend>(seed));
}

}  // namespace

Device FreshCpuDevice() { return CpuDevice(std::nullopt); }
Device SeededDevice(uint64_t seed) { return CpuDevice(seed); }

void OnEachDevice::SetUp() {
  if (GetParam() == "cpu") {
    device_ = FreshCpuDevice();
  } else if (is_seeded()) {
    const auto& tests = *::testing::UnitTest::GetInstance();
    device_ = SeededDevice(std::hash<std::string>()(tests.current_test_info()->name()));
  } else {
    const std::string name = std::string("cuda:") + GetParam().back();
    const std::vector<std::string> present = Device::List();
    if (std::count(present.begin(), present.end(), name) == 0) GTEST_SKIP() << "no " << name;
    device_ = Must(Device::Open(name));
  }
  stream_ = Must(device_->CreateStream());
}

Bytes RandomBytes(int64_t size, uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size + 8);
  for (int64_t i = 0; i < size; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

Bytes Download(const Device& device, const void* source, int64_t size, Stream stream) {
  Bytes bytes(size);
  Upload(device, bytes.data(), source, size, stream);
  return bytes;
}

void Upload(const Device& device, void* destination, const void* source, int64_t size,
            Stream stream) {
  Must(device.Copy(destination, source, size, stream));
  Must(device.Synchronize(stream));
}

::testing::AssertionResult SameBytes(const Bytes& actual, const Bytes& expected) {
  if (actual == expected) return ::testing::AssertionSuccess();
  if (actual.size() != expected.size()) {
    return ::testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  const auto [got, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
  return ::testing::AssertionFailure() << "byte " << got - actual.begin() << " of " << actual.size()
                                       << " is " << int{*got} << ", not " << int{*wanted};
}

}  // namespace kvtier::test
