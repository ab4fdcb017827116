#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "kvtier/device.h"
#include "kvtier/types.h"
#include "lifetimes.h"
#include "tensor.h"

// Reads lists, texts, sizes, times, devices and streams from Python. Each error names the argument.
namespace kvtier::python {

// The items of any iterable but a string.
nb::list ReadItems(const char* name, nb::handle object);
// An iterable of ints, or a 1-D integer tensor in host memory.
std::vector<int64_t> ReadInts(const char* name, nb::handle object);
std::vector<int32_t> ReadInt32s(const char* name, nb::handle object);
// A str, as UTF-8, or bytes.
std::string ReadText(const char* name, nb::handle object);

std::vector<std::string> ReadTexts(const char* name, nb::handle texts);
// An int, or a str such as "8GiB".
int64_t ReadBytes(const char* name, nb::handle size);
// Seconds, or a str such as "500ms".
absl::Duration ReadDuration(const char* name, nb::handle time);
// The same, or None for no limit.
absl::Duration ReadTimeout(nb::handle timeout);
// A name or a torch.device.
Device ReadDevice(nb::handle device);

// A record's field.
template <typename Int>
Int IntField(nb::handle record, const char* name) {
  const nb::object field = record.attr(name);
  Int value = 0;
  if (!nb::try_cast(field, value)) {
    Refuse(name, " is ", nb::repr(field).c_str(), "; it must be an int of ", 8 * sizeof(Int),
           " bits");
  }
  return value;
}

nb::list ToList(absl::Span<const int32_t> values);
nb::list ToList(absl::Span<const int64_t> values);

// A copy of a list in host memory, or a tensor on the GPU of `ordinal` to be read on `stream`.
struct Indices {
  Indices(const char* name, nb::handle object, int ordinal, std::optional<Stream> stream = {});
  IndexList list() const { return owner ? on_device : IndexList(on_host); }

  std::vector<int64_t> on_host;
  IndexList on_device;
  nb::object owner;
};

// A stream of our own, on the CPU too, which tests of order hold up.
struct DeviceStream {
  Device device;
  OwnedStream stream;
};
using PyStream = Handle<DeviceStream>;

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
