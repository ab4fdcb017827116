#include "arguments.h"

#include <utility>

#include "kvtier/units.h"

namespace kvtier::python {
namespace {

template <typename T>
nb::list ListOf(absl::Span<const T> values) {
  nb::list list;
  for (const T value : values) list.append(value);
  return list;
}

Stream ToStream(const nb::object& handle) {
  return Stream(reinterpret_cast<void*>(nb::cast<uintptr_t>(handle)));
}

// For an argument that is no `number`.
template <typename T>
T ReadWithUnit(const char* name, nb::handle text, absl::StatusOr<T> (*parse)(std::string_view),
               const char* number) {
  const std::string argument = absl::StrCat(name, " is ", nb::repr(text).c_str());
  if (!nb::isinstance<nb::str>(text)) {
    throw nb::type_error(absl::StrCat(argument, "; it must be ", number, ", or a str").c_str());
  }
  const absl::StatusOr<T> value = parse(ReadText(name, text));
  if (!value.ok()) Refuse(argument, ", which is ", value.status().message());
  return *value;
}

}  // namespace

nb::list ReadItems(const char* name, nb::handle object) {
  PyObject* source = object.ptr();
  const bool iterable = Py_TYPE(source)->tp_iter != nullptr || PySequence_Check(source);
  if (!iterable || PyUnicode_Check(source) || PyBytes_Check(source)) {
    Refuse(name, " is of type ", Py_TYPE(source)->tp_name, "; it must be a sequence");
  }
  PyObject* items = PySequence_List(source);
  if (items == nullptr) throw nb::python_error();
  return nb::steal<nb::list>(items);
}

std::vector<int64_t> ReadInts(const char* name, nb::handle object) {
  std::vector<int64_t> values;
  if (IsTensor(object)) {
    const Tensor tensor = Tensor::Read(name, object);
    tensor.ExpectOn(kHost);
    if (tensor.rank() != 1 || !tensor.HoldsIndices()) {
      tensor.Refuse("it must have one dimension, of int32 or int64");
    }
    values.resize(tensor.shape[0]);
    for (int64_t i = 0; i < tensor.shape[0]; ++i) {
      const int64_t at = i * tensor.strides[0];
      values[i] = tensor.bytes() == 8 ? reinterpret_cast<int64_t*>(tensor.data)[at]
                                      : reinterpret_cast<int32_t*>(tensor.data)[at];
    }
    return values;
  }
  const nb::list items = ReadItems(name, object);
  values.reserve(items.size());
  for (const nb::handle item : items) {
    const int64_t value = PyLong_AsLongLong(item.ptr());
    if (value == -1 && PyErr_Occurred()) {
      PyErr_Clear();
      Refuse(name, "[", values.size(), "] is ", nb::repr(item).c_str(),
             "; it must be an int of at most 64 bits");
    }
    values.push_back(value);
  }
  return values;
}

std::vector<int32_t> ReadInt32s(const char* name, nb::handle object) {
  const std::vector<int64_t> values = ReadInts(name, object);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::in_range<int32_t>(values[i])) {
      Refuse(name, "[", i, "] is ", values[i], "; it must fit in 32 bits");
    }
  }
  return {values.begin(), values.end()};
}

std::string ReadText(const char* name, nb::handle object) {
  PyObject* text = object.ptr();
  if (PyBytes_Check(text)) return std::string(PyBytes_AsString(text), PyBytes_Size(text));
  if (!PyUnicode_Check(text)) {
    Refuse(name, " is of type ", Py_TYPE(text)->tp_name, "; it must be str or bytes");
  }
  Py_ssize_t size = 0;
  const char* data = PyUnicode_AsUTF8AndSize(text, &size);
  if (data == nullptr) {
    PyErr_Clear();
    Refuse(name, " has a lone surrogate, which UTF-8 cannot encode");
  }
  return std::string(data, size);
}

std::vector<std::string> ReadTexts(const char* name, nb::handle texts) {
  std::vector<std::string> result;
  for (const nb::handle text : ReadItems(name, texts)) {
    result.push_back(ReadText(absl::StrCat(name, "[", result.size(), "]").c_str(), text));
  }
  return result;
}

int64_t ReadBytes(const char* name, nb::handle size) {
  if (int64_t bytes = 0; nb::try_cast(size, bytes)) return bytes;
  return ReadWithUnit(name, size, ParseBytes, "an int of at most 64 bits");
}

absl::Duration ReadDuration(const char* name, nb::handle time) {
  if (double seconds = 0; nb::try_cast(time, seconds)) return absl::Seconds(seconds);
  return ReadWithUnit(name, time, ParseDuration, "a number of seconds");
}

absl::Duration ReadTimeout(nb::handle timeout) {
  if (timeout.is_none()) return absl::InfiniteDuration();
  if (nb::isinstance<nb::str>(timeout)) return ReadDuration("timeout", timeout);
  double seconds = 0;
  if (!nb::try_cast(timeout, seconds) || !(seconds >= 0)) {
    Refuse("timeout is ", nb::repr(timeout).c_str(),
           "; it must be None, 0 or more seconds, or a str such as '500ms'");
  }
  return absl::Seconds(seconds);
}

Device ReadDevice(nb::handle device) {
  return OpenDevice(nb::str(Interop("device_name", device)).c_str());
}

nb::list ToList(absl::Span<const int32_t> values) { return ListOf(values); }
nb::list ToList(absl::Span<const int64_t> values) { return ListOf(values); }

Indices::Indices(const char* name, nb::handle object, int ordinal, std::optional<Stream> stream) {
  if (ordinal == kHost || !IsTensor(object) || Tensor::Read(name, object).ordinal == kHost) {
    on_host = ReadInts(name, object);
    return;
  }
  const Tensor tensor = Tensor::Borrow(name, object, stream);
  tensor.ExpectOn(ordinal);
  if (tensor.rank() != 1) tensor.Refuse("it must have one dimension");
  on_device = tensor.AsDeviceList();
  owner = tensor.owner;
}

StreamArgument::StreamArgument(const Device& device, nb::handle object) : device_(device) {
  if (object.is_none()) {
    is_caller_ = !device.is_cuda();
    if (!is_caller_) stream_ = ToStream(Interop("current_stream", device.cuda_ordinal()));
  } else if (nb::isinstance<PyStream>(object)) {
    const auto own = nb::cast<const PyStream&>(object).Get();
    if (own->device.name() != device.name()) {
      Refuse("stream is of ", own->device.name(), "; it must be of ", device.name());
    }
    stream_ = own->stream;
  } else {
    stream_ = ToStream(Interop("stream_handle", object, device.name().c_str()));
  }
}

void StreamArgument::Join() const {
  if (!is_caller_) return;
  const Event reached = Check(device_.Record(stream_));
  AwaitInterruptibly([&](absl::Duration slice) { return reached.Await(slice); });
}

}  // namespace kvtier::python
