#include "tensor_file.h"

#include <cstdlib>
#include <exception>
#include <new>
#include <set>

extern "C" {
#include "core/params.h"
}

namespace deploykit {
namespace {

void* AlignedBlock(size_t size) {
  void* block;
  if (posix_memalign(&block, 64, size)) throw std::bad_alloc();
  return block;
}

// Gives a tensor the block to own or, with none, a new one.
struct BlockOwner {
  void AllocData(DLTensor* tensor) {
    tensor->data = block ? block : AlignedBlock(tvm::ffi::GetDataSize(*tensor) + 1);
  }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
  void* block = nullptr;
};

// No exception may pass through the reader, which is in C, so one is kept until that returns.
struct TensorSource : ParamsSource {
  explicit TensorSource(HashedFile& file)
      : ParamsSource{Read, Allocate, file.left(), nullptr}, file(file) {}
  ~TensorSource() {
    for (void* block : blocks) std::free(block);
  }

  static bool Read(ParamsSource* source, void* into, size_t size) {
    auto* self = static_cast<TensorSource*>(source);
    try {
      self->file.Read(into, size);
    } catch (...) {
      self->thrown = std::current_exception();
    }
    return !self->thrown;
  }

  static void* Allocate(ParamsSource* source, size_t size) {
    auto* self = static_cast<TensorSource*>(source);
    void* block = nullptr;
    try {
      self->blocks.insert(block = AlignedBlock(size));
      return block;
    } catch (...) {
      std::free(block);
      self->thrown = std::current_exception();
      return nullptr;
    }
  }

  HashedFile& file;
  std::set<void*> blocks;  // Those that no tensor owns.
  std::exception_ptr thrown;
};

}  // namespace

tvm::ffi::Tensor NewTensor(const std::vector<int64_t>& shape, DLDataType dtype) {
  return tvm::ffi::Tensor::FromNDAlloc(BlockOwner(), {shape.data(), shape.size()}, dtype,
                                       {kDLCPU, 0});
}

NamedTensors ReadTensorFile(HashedFile& file) {
  TensorSource source(file);
  const TensorList list = read_params(&source);
  if (source.thrown) std::rethrow_exception(source.thrown);
  if (source.fault) throw std::runtime_error(file.path() + ": " + source.fault);
  NamedTensors tensors;
  for (const NamedTensor* item = list.items; item < list.items + list.count; ++item) {
    const DLDataType dtype = {item->type_code, item->type_bits, 1};
    auto tensor = tvm::ffi::Tensor::FromNDAlloc(BlockOwner{item->data}, {item->shape, item->rank},
                                                dtype, {kDLCPU, 0});
    source.blocks.erase(item->data);
    tensors.emplace_back(item->name, std::move(tensor));
  }
  return tensors;
}

}  // namespace deploykit
