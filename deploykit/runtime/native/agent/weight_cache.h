// A model's weights as one block of memory, kept in a file between sessions where there is room.
// The file is mapped, not read, so a cache in a RAM disk costs no second copy.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace deploykit {

// Its functions throw std::runtime_error with the cause.
class WeightBlock {
 public:
  // Finds the block in the cache, or gets ready to receive it. `name` is hexadecimal.
  WeightBlock(const std::string& folder, uint64_t limit, const std::string& name, uint64_t size,
              uint32_t checksum);
  WeightBlock(const WeightBlock&) = delete;
  ~WeightBlock();

  void Append(std::string_view bytes);

  bool complete() const { return complete_; }
  // Whether it will be a file on a disk, which the kernel need not hold in memory all at once.
  bool IsPageable() const;
  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  bool MapCached();
  bool MapFile(int file);
  void MoveToMemory();
  void Finish();
  void DropDraft();

  std::string path_;
  size_t size_;
  uint32_t checksum_;
  char* data_ = nullptr;
  int draft_ = -1;
  size_t received_ = 0;
  uint32_t received_checksum_ = 0;
  bool complete_ = false;
};

// Safe in a signal handler.
void RemoveOwnDraft();
void RemoveAbandonedDrafts(const std::string& folder);

}  // namespace deploykit
