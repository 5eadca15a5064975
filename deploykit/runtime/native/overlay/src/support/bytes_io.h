// Streams over memory.
#pragma once

#include <tvm/support/io.h>

#include <string>
#include <string_view>

namespace tvm::support {

class BytesInStream : public Stream {
 public:
  using Stream::Read;
  using Stream::Write;

  // Does not copy: `bytes` must outlive the stream.
  template <typename Bytes>
  explicit BytesInStream(const Bytes& bytes) : unread_(bytes.data(), bytes.size()) {}

  size_t Read(void* data, size_t size) final {
    size_t count = unread_.copy(static_cast<char*>(data), size);
    unread_.remove_prefix(count);
    return count;
  }
  size_t Write(const void*, size_t) final { return 0; }

 private:
  std::string_view unread_;
};

class BytesOutStream : public Stream {
 public:
  using Stream::Read;
  using Stream::Write;

  explicit BytesOutStream(std::string* bytes) : bytes_(bytes) {}

  size_t Read(void*, size_t) final { return 0; }
  size_t Write(const void* data, size_t size) final {
    bytes_->append(static_cast<const char*>(data), size);
    return size;
  }

 private:
  std::string* bytes_;
};

}  // namespace tvm::support
