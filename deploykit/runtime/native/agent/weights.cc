#include "weights.h"

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include <memory>
#include <vector>

#include "weight_cache.h"
#include "weight_index.h"

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

std::shared_ptr<WeightBlock> current;

// Makes a tensor that points into a block and keeps it alive.
struct WithinBlock {
  void AllocData(DLTensor* tensor) { tensor->data = block->data() + offset; }
  void FreeData(DLTensor*) {}

  std::shared_ptr<WeightBlock> block;
  uint64_t offset;
};

// `function`, with the current block's tensors added to the arguments of every call.
ffi::Function Bind(TVMFFIByteArray* index, ffi::Function function) {
  if (!current || !current->complete()) TVM_FFI_THROW(ValueError) << "the weights have not arrived";
  std::vector<ffi::Tensor> weights;
  for (const WeightEntry& entry : ParseWeightIndex({index->data, index->size}, current->size())) {
    weights.push_back(ffi::Tensor::FromNDAlloc(WithinBlock{current, entry.offset},
                                               {entry.shape.data(), entry.shape.size()},
                                               {entry.type_code, entry.bits, 1}, {kDLCPU, 0}));
  }
  current.reset();
  return ffi::Function::FromPacked([=](ffi::PackedArgs given, ffi::Any* result) {
    std::vector<ffi::AnyView> arguments(given.data(), given.data() + given.size());
    arguments.insert(arguments.end(), weights.begin(), weights.end());
    function.CallPacked(arguments.data(), arguments.size(), result);
  });
}

}  // namespace

void RegisterWeightFunctions(const Options& options) {
  ffi::reflection::GlobalDef()
      .def("deploykit.weights.open",
           [&options](const std::string& name, int64_t size, int64_t checksum) {
             current.reset();
             current = std::make_shared<WeightBlock>(options.cache_folder, options.cache_limit,
                                                     name, size, checksum);
             return current->complete();
           })
      .def("deploykit.weights.append",
           [](TVMFFIByteArray* bytes) {
             if (!current) TVM_FFI_THROW(ValueError) << "no weights are open";
             current->Append({bytes->data, bytes->size});
           })
      .def("deploykit.weights.are_pageable", [] { return current && current->IsPageable(); })
      .def("deploykit.weights.bind", Bind);
}

}  // namespace deploykit
