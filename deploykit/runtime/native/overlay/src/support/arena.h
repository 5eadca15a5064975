// Scratch memory for one RPC packet, freed all at once.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace tvm::support {

class Arena {
 public:
  template <typename T>
  T* allocate_(int count) {
    // The count comes off the wire; calloc checks the product for overflow.
    void* block = count < 0 ? nullptr : std::calloc(count + size_t{1}, sizeof(T));
    if (block == nullptr) throw std::bad_alloc();
    blocks_.emplace_back(block, &std::free);
    return static_cast<T*>(block);
  }

  void RecycleAll() { blocks_.clear(); }

 private:
  std::vector<std::unique_ptr<void, void (*)(void*)>> blocks_;
};

}  // namespace tvm::support
