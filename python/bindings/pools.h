#pragma once

#include <cstdint>
#include <string>
#include <variant>

#include "arguments.h"
#include "kvtier/host_pool.h"
#include "kvtier/transfer_engine.h"

// What the cache's bindings need of the pools' and the transfer engine's.
namespace kvtier::python {

struct EitherPool {
  const Pool& pool() const {
    if (const auto* device_pool = std::get_if<DevicePool>(&value)) return *device_pool;
    return std::get<HostPool>(value);
  }

  std::variant<DevicePool, HostPool> value;
};

struct PyPool : Handle<EitherPool> {
  using Handle::Handle;
};

struct PyDevicePool : PyPool {
  explicit PyDevicePool(DevicePool pool) : PyPool(EitherPool{std::move(pool)}) {}
};

struct PyHostPool : PyPool {
  explicit PyHostPool(HostPool pool) : PyPool(EitherPool{std::move(pool)}) {}
};

// Calls `call(device_pool, host_pool)` as Unlocked does.
template <typename Call>
auto WithPools(const PyDevicePool& device_pool, const PyHostPool& host_pool, const Call& call) {
  const auto device = device_pool.Get();
  const auto host = host_pool.Get();
  return Unlocked(
      [&] { return call(std::get<DevicePool>(device->value), std::get<HostPool>(host->value)); });
}

struct DeviceTransfer {
  Device device;
  Transfer transfer;
};
using PyTransfer = Handle<DeviceTransfer, Closing::kQuick>;

DType ReadDType(nb::handle dtype, const char* argument = "dtype");
HostLayout ReadHostLayout(const std::string& layout);
TransferEngineOptions ReadTransferOptions(nb::handle staging_bytes, const std::string& path,
                                          int max_kernel_blocks);
nb::object ToRecord(const TransferStats& stats);

}  // namespace kvtier::python
