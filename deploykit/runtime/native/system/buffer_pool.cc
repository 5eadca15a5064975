#include "buffer_pool.h"

#include <tvm/runtime/device_api.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <new>

namespace deploykit {
namespace {

constexpr size_t kPageBytes = 4096;
// A small tensor that lives long must not take the block that a large one is about to need.
constexpr size_t kMostOversize = 4;

size_t WholePages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

}  // namespace

BufferPool::Buffer BufferPool::Alloc(DLDevice device, size_t bytes, size_t alignment, DLDataType) {
  if (bytes > SIZE_MAX / 2) throw std::bad_alloc();
  size_t size = std::max(WholePages(bytes), kPageBytes);
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto larger = FirstFree(size);
  if (larger != free_.end() && larger->size / kMostOversize <= size) {
    // The last of its equals was freed last, and so is still in the CPU's cache.
    const auto last = FirstFree(larger->size + 1) - 1;
    const Buffer found = *last;
    free_.erase(last);
    return found;
  }
  if (larger != free_.begin() && (larger - 1)->size >= size / kMostOversize) {
    // With room to spare, so that a tensor which grows at each run is seldom moved.
    size = std::max(size, WholePages((larger - 1)->size / 8 * 9));
    Release(larger - 1, larger);
  }
  // Free is called from destructors, and so must find its room ready.
  if (free_.capacity() <= block_count_) free_.reserve(2 * block_count_ + 1);
  void* data;
  alignment = std::max<size_t>(alignment, tvm::runtime::kAllocAlignment);
  if (posix_memalign(&data, alignment, size) != 0) {
    Release(free_.begin(), free_.end());
    if (posix_memalign(&data, alignment, size) != 0) throw std::bad_alloc();
  }
  ++block_count_;
  held_bytes_ += size;
  return {data, size, device, type()};
}

void BufferPool::Free(const Buffer& buffer) {
  const std::lock_guard<std::mutex> lock(mutex_);
  free_.insert(FirstFree(buffer.size + 1), buffer);
}

void BufferPool::Clear() {
  const std::lock_guard<std::mutex> lock(mutex_);
  Release(free_.begin(), free_.end());
}

std::vector<BufferPool::Buffer>::iterator BufferPool::FirstFree(size_t least_bytes) {
  return std::partition_point(free_.begin(), free_.end(),
                              [=](const Buffer& block) { return block.size < least_bytes; });
}

void BufferPool::Release(std::vector<Buffer>::iterator first, std::vector<Buffer>::iterator end) {
  for (auto block = first; block != end; ++block) {
    std::free(block->data);
    --block_count_;
    held_bytes_ -= block->size;
  }
  free_.erase(first, end);
}

}  // namespace deploykit
