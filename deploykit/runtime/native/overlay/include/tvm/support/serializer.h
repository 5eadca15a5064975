// How each type is laid out on a Stream: numbers by value, sequences as a u64 count and the items.
#pragma once

#include <dlpack/dlpack.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>
#include <tvm/support/io.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tvm::support {

template <typename T>
struct Serializer<T, std::enable_if_t<kIsNumber<T>>> {
  static bool Read(Stream* stream, T* value) { return stream->ReadArray(value, 1); }
  static void Write(Stream* stream, T value) {
    if (!TVM_FFI_IO_NO_ENDIAN_SWAP) ffi::ByteSwap(&value, sizeof(T), 1);
    stream->Write(&value, sizeof(T));
  }
};

template <typename Sequence>
struct SequenceSerializer {
  static bool Read(Stream* stream, Sequence* items) {
    uint64_t count;
    if (!stream->Read(&count) || count > items->max_size()) return false;
    items->resize(count);
    return stream->ReadArray(items->data(), items->size());
  }
  static void Write(Stream* stream, const Sequence& items) {
    stream->Write<uint64_t>(items.size());
    stream->WriteArray(items.data(), items.size());
  }
};

template <>
struct Serializer<std::string> : SequenceSerializer<std::string> {};

template <typename T>
struct Serializer<std::vector<T>> : SequenceSerializer<std::vector<T>> {};

// An immutable FFI container travels as its standard counterpart.
template <typename Container, typename Standard>
struct ContainerSerializer {
  static bool Read(Stream* stream, Container* items) {
    Standard standard;
    if (!stream->Read(&standard)) return false;
    *items = Container(std::move(standard));
    return true;
  }
};

template <>
struct Serializer<ffi::String> : ContainerSerializer<ffi::String, std::string> {
  static void Write(Stream* stream, const ffi::String& text) { stream->Write(std::string(text)); }
};

template <typename T>
struct Serializer<ffi::Array<T>> : ContainerSerializer<ffi::Array<T>, std::vector<T>> {
  static void Write(Stream* stream, const ffi::Array<T>& items) {
    stream->Write(std::vector<T>(items.begin(), items.end()));
  }
};

template <>
struct Serializer<DLDataType> {
  static bool Read(Stream* stream, DLDataType* type) {
    return stream->Read(&type->code) && stream->Read(&type->bits) && stream->Read(&type->lanes);
  }
  static void Write(Stream* stream, DLDataType type) {
    stream->Write(type.code);
    stream->Write(type.bits);
    stream->Write(type.lanes);
  }
};

template <>
struct Serializer<DLDevice> {
  static bool Read(Stream* stream, DLDevice* device) {
    return stream->Read(&device->device_type) && stream->Read(&device->device_id);
  }
  static void Write(Stream* stream, DLDevice device) {
    stream->Write(device.device_type);
    stream->Write(device.device_id);
  }
};

}  // namespace tvm::support
