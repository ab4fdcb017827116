#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/inlined_vector.h"
#include "interpreter.h"
#include "kvtier/device.h"
#include "kvtier/geometry.h"
#include "kvtier/types.h"

// Reads tensors through DLPack. Each error names the argument.
namespace kvtier::python {

// The ordinal of host memory, as of the CPU device.
inline constexpr int kHost = -1;
std::string DeviceName(int ordinal);

// PyTorch's name.
const char* TorchName(DType dtype);

// A description of a tensor, valid while the object that it was read from lives.
struct Tensor {
  // Cheap, for use within one call.
  static Tensor Read(std::string name, nb::handle object);
  // With an `owner` that keeps the memory alive, whatever becomes of `object`.
  // A producer other than PyTorch orders `stream`, or else the current one, behind its own work.
  static Tensor Borrow(std::string name, nb::handle object, std::optional<Stream> stream = {});

  int rank() const { return shape.size(); }
  int bytes() const { return type.bits / 8; }
  // Of the dimensions from `first` on.
  int64_t Elements(int first = 0) const;
  bool IsContiguous(int first = 0) const;

  std::optional<DType> dtype() const;
  bool HoldsBytes() const;
  bool HoldsIndices() const;

  // Raises "NAME is a tensor [2, 3] of float16 on cpu; RULE".
  [[noreturn]] void Refuse(absl::string_view rule) const;
  void ExpectOn(int expected_ordinal) const;
  void ExpectWritable() const;
  // Contiguous int32 or int64, as the device reads them.
  IndexList AsDeviceList() const;

  std::string name;
  std::byte* data = nullptr;
  int ordinal = kHost;
  nb::dlpack::dtype type;
  absl::InlinedVector<int64_t, 5> shape;
  absl::InlinedVector<int64_t, 5> strides;  // in elements
  bool writable = true;
  nb::object owner;
};

bool IsTensor(nb::handle object);

}  // namespace kvtier::python
