// Base64 filters, with which TVM writes tensors into JSON.
#pragma once

#include <tvm/support/io.h>

#include <cstdint>
#include <string_view>

namespace tvm::support {

constexpr std::string_view kBase64Digits =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

class Base64OutStream : public Stream {
 public:
  explicit Base64OutStream(Stream* sink) : sink_(sink) {}

  size_t Read(void*, size_t) final { return 0; }
  size_t Write(const void* data, size_t size) final {
    for (size_t i = 0; i < size; ++i) {
      bits_ = bits_ << 8 | static_cast<const uint8_t*>(data)[i];
      for (bit_count_ += 8; bit_count_ >= 6; bit_count_ -= 6) {
        sink_->Write(kBase64Digits[bits_ >> (bit_count_ - 6) & 63]);
      }
    }
    return size;
  }

  void Finish() {
    if (bit_count_ == 0) return;
    sink_->Write(kBase64Digits[bits_ << (6 - bit_count_) & 63]);
    sink_->Write("==", bit_count_ == 2 ? 2 : 1);
    bit_count_ = 0;
  }

 private:
  Stream* sink_;
  uint32_t bits_ = 0;
  int bit_count_ = 0;
};

class Base64InStream : public Stream {
 public:
  explicit Base64InStream(Stream* source) : source_(source) {}

  void InitPosition() {}
  size_t Write(const void*, size_t) final { return 0; }
  size_t Read(void* data, size_t size) final {
    size_t count = 0;
    for (char digit; count < size && source_->Read(&digit);) {
      size_t value = kBase64Digits.find(digit);
      if (value == std::string_view::npos) continue;
      bits_ = bits_ << 6 | value;
      bit_count_ += 6;
      if (bit_count_ >= 8) {
        bit_count_ -= 8;
        static_cast<uint8_t*>(data)[count++] = bits_ >> bit_count_;
      }
    }
    return count;
  }

 private:
  Stream* source_;
  uint32_t bits_ = 0;
  int bit_count_ = 0;
};

}  // namespace tvm::support
