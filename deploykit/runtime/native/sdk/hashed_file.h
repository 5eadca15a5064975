// A file that is hashed as it is read, so that what was checked is what is used.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>
#include <string>

extern "C" {
#include "core/sha256.h"
}

namespace deploykit {

struct FileError : std::runtime_error {
  using runtime_error::runtime_error;
};

// Throws FileError if it cannot be read, and std::runtime_error if it ends too soon.
class HashedFile {
 public:
  explicit HashedFile(const std::string& path)
      : path_(path), descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    const off_t size = descriptor_ < 0 ? -1 : lseek(descriptor_, 0, SEEK_END);
    if (size < 0 || lseek(descriptor_, 0, SEEK_SET) != 0) {
      const FileError fault = Fault();
      if (descriptor_ >= 0) close(descriptor_);
      throw fault;
    }
    left_ = size;
  }
  // A file that is in memory already. `path` only names it in errors.
  HashedFile(const std::string& path, const void* content, size_t size)
      : path_(path), content_(static_cast<const char*>(content)), left_(size) {}
  HashedFile(const HashedFile&) = delete;
  ~HashedFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  const std::string& path() const { return path_; }
  uint64_t left() const { return left_; }

  void Read(void* into, uint64_t size) {
    for (char* next = static_cast<char*>(into); size > 0;) {
      const ssize_t count = size > left_ ? 0 : ReadPiece(next, std::min(size, kPiece));
      if (count < 0 && errno == EINTR) continue;
      if (count < 0) throw Fault();
      if (count == 0) throw std::runtime_error(path_ + " is truncated");
      update_sha256(&hash_, next, count);
      next += count, size -= count, left_ -= count;
    }
  }

  std::string Text(uint64_t size, uint64_t most) {
    if (size > most) throw std::runtime_error(path_ + " is damaged: it states an absurd size");
    if (size > left_) throw std::runtime_error(path_ + " is truncated");
    std::string text(size, '\0');
    Read(text.data(), size);
    return text;
  }

  // Of the whole file: it reads what is left.
  std::string Hash() {
    while (left_ > 0) Text(std::min(left_, kPiece), kPiece);
    std::string digits(kSha256Digits, '\0');
    finish_sha256(&hash_, digits.data());
    return digits;
  }

 private:
  static constexpr uint64_t kPiece = 1 << 16;

  ssize_t ReadPiece(char* into, size_t size) {
    if (descriptor_ >= 0) return read(descriptor_, into, size);
    std::memcpy(into, content_, size);
    content_ += size;
    return size;
  }

  FileError Fault() const {
    return FileError("cannot read " + path_ + ": " + std::strerror(errno));
  }

  std::string path_;
  int descriptor_ = -1;
  const char* content_ = nullptr;
  uint64_t left_ = 0;
  Sha256 hash_ = start_sha256();
};

}  // namespace deploykit
