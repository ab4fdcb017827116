#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "interpreter.h"
#include "kvtier/device.h"
#include "kvtier/geometry.h"
#include "kvtier/types.h"

// Reads tensors, lists and streams from Python objects. Each error names the argument.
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
  static Tensor Borrow(std::string name, nb::handle object);

  int rank() const { return shape.size(); }
  int bytes() const { return type.bits / 8; }
  // Of the dimensions from `first` on.
  int64_t Elements(int first = 0) const;
  bool IsContiguous(int first = 0) const;

  std::optional<DType> dtype() const;
  bool HoldsBytes() const;
  bool HoldsIndices() const;

  // Raises "NAME is a float16 tensor [2, 3] on cpu; RULE".
  [[noreturn]] void Refuse(absl::string_view rule) const;
  void ExpectOn(int expected_ordinal) const;
  // Contiguous int32 or int64, as the device reads them.
  IndexList AsDeviceList() const;

  std::string name;
  std::byte* data = nullptr;
  int ordinal = kHost;
  nb::dlpack::dtype type;
  absl::InlinedVector<int64_t, 5> shape;
  absl::InlinedVector<int64_t, 5> strides;  // in elements
  nb::object owner;
};

bool IsTensor(nb::handle object);

// The items of any iterable but a string.
nb::list ReadItems(const char* name, nb::handle object);
// An iterable of ints, or a 1-D integer tensor in host memory.
std::vector<int64_t> ReadInts(const char* name, nb::handle object);
std::vector<int32_t> ReadInt32s(const char* name, nb::handle object);
// A str, as UTF-8, or bytes.
std::string ReadText(const char* name, nb::handle object);

nb::list ToList(absl::Span<const int32_t> values);
nb::list ToList(absl::Span<const int64_t> values);

// A copy of a list in host memory, or a tensor on the GPU of `ordinal`.
struct Indices {
  Indices(const char* name, nb::handle object, int ordinal);
  IndexList list() const { return owner ? on_device : IndexList(on_host); }

  std::vector<int64_t> on_host;
  IndexList on_device;
  nb::object owner;
};

// kvtier.Stream.
struct DeviceStream {
  Device device;
  OwnedStream stream;
};

// A `stream` argument. None is PyTorch's current stream on a GPU, and on the CPU the calling
// thread, since that is where PyTorch computes.
class StreamArgument {
 public:
  StreamArgument(const Device& device, nb::handle object);

  Stream get() const { return stream_; }
  // Call after making the stream wait: if it stands for the calling thread, that thread waits.
  void Join() const;

 private:
  const Device& device_;
  Stream stream_;
  bool is_caller_ = false;
};

}  // namespace kvtier::python
