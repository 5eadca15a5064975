// The byte stream that TVM's runtime sources expect. Everything on it is little-endian.
#pragma once

#include <tvm/ffi/endian.h>

#include <cstddef>
#include <type_traits>

namespace tvm::support {

template <typename T, typename = void>
struct Serializer;

template <typename T>
constexpr bool kIsNumber = std::is_arithmetic_v<T> || std::is_enum_v<T>;

class Stream {
 public:
  virtual ~Stream() = default;
  virtual size_t Read(void* data, size_t size) = 0;
  virtual size_t Write(const void* data, size_t size) = 0;

  template <typename T>
  bool Read(T* value) {
    return Serializer<T>::Read(this, value);
  }

  template <typename T>
  void Write(const T& value) {
    Serializer<T>::Write(this, value);
  }

  template <typename T>
  bool ReadArray(T* items, size_t count) {
    if constexpr (kIsNumber<T>) {
      if (Read(static_cast<void*>(items), count * sizeof(T)) != count * sizeof(T)) return false;
      if (!TVM_FFI_IO_NO_ENDIAN_SWAP && sizeof(T) > 1) ffi::ByteSwap(items, sizeof(T), count);
    } else {
      for (size_t i = 0; i < count; ++i) {
        if (!Read(items + i)) return false;
      }
    }
    return true;
  }

  template <typename T>
  void WriteArray(const T* items, size_t count) {
    if constexpr (kIsNumber<T> && (TVM_FFI_IO_NO_ENDIAN_SWAP || sizeof(T) == 1)) {
      Write(static_cast<const void*>(items), count * sizeof(T));
    } else {
      for (size_t i = 0; i < count; ++i) Write(items[i]);
    }
  }
};

}  // namespace tvm::support

#include <tvm/support/serializer.h>
