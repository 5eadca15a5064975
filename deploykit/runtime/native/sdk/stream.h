// One user of a model, with its own machine, memory, inputs, outputs and state.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/function.h>

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "model.h"
#include "plan/cache.h"
#include "system/buffer_pool.h"

namespace deploykit {

class Stream {
 public:
  explicit Stream(std::shared_ptr<const Model> model);
  ~Stream();

  const std::shared_ptr<const Model>& model() const { return model_; }

  void SetInput(const deploykit_tensor& input);
  // If it fails, the state is as it was.
  void Run();
  deploykit_tensor Output(const char* name) const;
  void Reset();

 private:
  struct Argument {
    std::optional<tvm::ffi::Tensor> value;
    // For a state that has had no value since the last reset.
    const tvm::ffi::Tensor* initial = nullptr;
  };

  tvm::ffi::Tensor InitialValue(size_t position) const;
  tvm::ffi::Tensor Feeds() const;
  // Null unless the value is a key-value cache that grows in place.
  const GrowingCache* CacheIn(const tvm::ffi::Tensor& value, const Port& port) const;

  // In this order, since tensors go back to the pool, and functions are in the model's code.
  std::shared_ptr<const Model> model_;
  BufferPool pool_;
  std::optional<tvm::ffi::Module> machine_;
  std::optional<tvm::ffi::Function> main_;
  std::optional<tvm::ffi::Tensor> feeds_;  // Only for `streamed_main`.
  std::vector<Argument> arguments_;
  std::optional<tvm::ffi::Array<tvm::ffi::Tensor>> results_;
  mutable std::map<size_t, tvm::ffi::Tensor> dense_caches_;  // Those asked for since the last run.
};

}  // namespace deploykit
