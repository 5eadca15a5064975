// The RPC endpoint's byte queue. It empties after every packet, so it has no need to wrap around,
// and every transfer is one bulk copy.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

namespace tvm::support {

class RingBuffer {
 public:
  size_t bytes_available() const { return end_ - begin_; }

  // Makes room to hold `size` unread bytes.
  void Reserve(size_t size) {
    if (size <= bytes_.size() - begin_) return;
    std::copy(bytes_.begin() + begin_, bytes_.begin() + end_, bytes_.begin());
    end_ -= begin_;
    begin_ = 0;
    if (size > bytes_.size()) bytes_.resize(size);
  }

  // `send(data, size)` returns how many bytes it took.
  template <typename Send>
  size_t ReadWithCallback(Send send, size_t most) {
    size_t count = send(bytes_.data() + begin_, std::min(most, bytes_available()));
    begin_ += count;
    if (begin_ == end_) begin_ = end_ = 0;
    return count;
  }

  // `receive(data, size)` returns how many bytes it gave.
  template <typename Receive>
  size_t WriteWithCallback(Receive receive, size_t most) {
    Reserve(bytes_available() + most);
    size_t count = receive(bytes_.data() + end_, most);
    end_ += count;
    return count;
  }

  void Read(void* data, size_t size) {
    if (size > bytes_available()) throw std::out_of_range("read past the end of an RPC packet");
    ReadWithCallback([data](const char* from, size_t n) { return Copy(from, n, data); }, size);
  }

  void Write(const void* data, size_t size) {
    WriteWithCallback([data](char* to, size_t n) { return Copy(data, n, to); }, size);
  }

 private:
  static size_t Copy(const void* from, size_t size, void* to) {
    if (size != 0) std::memcpy(to, from, size);
    return size;
  }

  std::vector<char> bytes_;
  size_t begin_ = 0;
  size_t end_ = 0;
};

}  // namespace tvm::support
