#include "stream.h"

#include <tvm/ffi/dtype.h>
#include <tvm/runtime/vm/vm.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "registry_lock.h"
#include "system/thread_pool.h"

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

std::atomic<int> open_streams;

size_t PositionOf(const char* name, const std::vector<Port>& ports, const std::string& role) {
  for (size_t i = 0; i < ports.size(); ++i) {
    if (name && ports[i].name == name) return i;
  }
  throw Failure(DEPLOYKIT_BAD_ARGUMENT,
                "the model has no " + role + " '" + (name ? name : "") + "'");
}

ffi::Tensor DenseCopy(const GrowingCache& cache) {
  const ffi::Tensor dense = NewTensor({cache.shape, cache.shape + kCacheRank}, {kDLFloat, 32, 1});
  const char* const elements = reinterpret_cast<const char*>(&cache + 1);
  const size_t bytes = ffi::GetDataSize(dense);
  for (size_t offset = 0; offset < bytes;) {
    size_t run = bytes - offset;
    const size_t place = place_in_cache(cache.shape, cache.pitch, offset, &run);
    std::memcpy(static_cast<char*>(dense.data_ptr()) + offset, elements + place, run);
    offset += run;
  }
  return dense;
}

}  // namespace

Stream::Stream(std::shared_ptr<const Model> model)
    : model_(std::move(model)), arguments_(model_->argument_count) {
  const RegistryLock lock;
  machine_ = (*model_->library)->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  const int allocator = tvm::runtime::memory::kNaive;
  (*machine_)->GetFunction("vm_initialization").value()(int{kDLCPU}, 0, allocator);
  // A pool of its own: closing frees it all, and no other thread can hold its lock at a fork.
  static_cast<tvm::runtime::vm::VirtualMachine*>(machine_->operator->())->allocators[0] = &pool_;
  const auto streamed = (*machine_)->GetFunction("streamed_main");
  if (streamed && !model_->states.empty()) feeds_ = Feeds();
  main_ = feeds_ ? streamed.value() : (*machine_)->GetFunction("main").value();
  Reset();
  ++open_streams;
}

Stream::~Stream() {
  // No thread may be left in the code of a plugin that is about to be unloaded.
  if (--open_streams == 0) StopWorkers();
}

void Stream::SetInput(const deploykit_tensor& input) {
  const size_t position = PositionOf(input.name, model_->inputs, "input");
  const Port& port = model_->inputs[position];
  // So that a run after a refusal cannot quietly use another value.
  arguments_[position] = {};
  if (port.dtype != input.dtype) {
    throw Failure(DEPLOYKIT_BAD_ARGUMENT,
                  "input '" + port.name + "' must be " + port.dtype + ", not " + input.dtype);
  }
  const ffi::ShapeView shape(input.shape, input.rank);
  model_->CheckShape(port, shape);
  double bytes = port.ElementBytes();
  for (int64_t size : shape) bytes *= size;
  if (bytes != input.bytes || (!input.data && bytes > 0)) {
    throw Failure(DEPLOYKIT_BAD_ARGUMENT,
                  "input '" + port.name + "' has other data than its shape needs");
  }
  const ffi::Tensor value =
      pool_.Empty(ffi::Shape(shape), ffi::StringToDLDataType(port.dtype), {kDLCPU, 0});
  if (input.bytes > 0) std::memcpy(value.data_ptr(), input.data, input.bytes);
  arguments_[position].value = value;
}

void Stream::Run() {
  results_.reset();
  dense_caches_.clear();
  std::vector<ffi::Tensor> values;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (!arguments_[i].value && !arguments_[i].initial)
      throw Failure(DEPLOYKIT_BAD_ARGUMENT, "input '" + model_->inputs.at(i).name + "' is not set");
    values.push_back(arguments_[i].value ? *arguments_[i].value : InitialValue(i));
  }
  for (const State& state : model_->states) {
    // One that grows may have outgrown the model.
    if (state.argument >= model_->inputs.size()) continue;
    const Port& port = model_->inputs[state.argument];
    const ffi::Tensor& value = values[state.argument];
    const GrowingCache* const cache = CacheIn(value, port);
    model_->CheckShape(port, cache ? ffi::ShapeView(cache->shape, kCacheRank) : value.shape());
  }
  std::vector<ffi::AnyView> views;
  if (feeds_) views.emplace_back(*feeds_);
  views.insert(views.end(), values.begin(), values.end());
  for (const auto& weight : model_->weights) views.emplace_back(weight.second);
  ffi::Any returned;
  {
    const RunInProgress running;
    main_->CallPacked(views.data(), views.size(), &returned);
  }
  const auto results = returned.cast<ffi::Array<ffi::Tensor>>();
  for (const State& state : model_->states) arguments_[state.argument] = {results[state.result]};
  results_ = results;
}

deploykit_tensor Stream::Output(const char* name) const {
  const size_t position = PositionOf(name, model_->outputs, "output");
  if (!results_)
    throw Failure(DEPLOYKIT_BAD_ARGUMENT, "the model has not run, or its last run failed");
  const Port& port = model_->outputs[position];
  ffi::Tensor value = (*results_)[position];
  if (const GrowingCache* const cache = CacheIn(value, port)) {
    if (!dense_caches_.count(position)) dense_caches_.emplace(position, DenseCopy(*cache));
    value = dense_caches_.at(position);
  }
  const DLTensor& tensor = *value.GetDLTensorPtr();
  const char* data = static_cast<const char*>(tensor.data) + tensor.byte_offset;
  return {port.name.c_str(),       port.dtype.c_str(), tensor.ndim, tensor.shape, data,
          ffi::GetDataSize(tensor)};
}

ffi::Tensor Stream::Feeds() const {
  const int64_t count = model_->argument_count;
  const ffi::Tensor feeds = NewTensor({count, 2}, {kDLInt, 64, 1});
  Feed* const rows = static_cast<Feed*>(feeds.data_ptr());
  std::fill_n(rows, count, Feed{-1, 0});
  for (const State& state : model_->states) rows[state.argument].output = state.result;
  return feeds;
}

const GrowingCache* Stream::CacheIn(const ffi::Tensor& value, const Port& port) const {
  const bool is_cache = feeds_ && port.dtype == "float32" && value.dtype().code == kDLInt;
  return is_cache ? static_cast<const GrowingCache*>(value.data_ptr()) : nullptr;
}

void Stream::Reset() {
  for (const State& state : model_->states) arguments_[state.argument] = {{}, &state.initial};
}

// A size that the state shares with an input that is set, such as the batch, follows that input.
ffi::Tensor Stream::InitialValue(size_t position) const {
  const ffi::Tensor& stored = *arguments_[position].initial;
  const std::vector<Port>& inputs = model_->inputs;
  if (position >= inputs.size()) return stored;
  std::map<std::string, int64_t> sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t axis = 0; arguments_[i].value && axis < inputs[i].shape.size(); ++axis) {
      if (inputs[i].shape[axis] < 0)
        sizes[inputs[i].symbols[axis]] = arguments_[i].value->shape().at(axis);
    }
  }
  std::vector<int64_t> shape(stored.shape().begin(), stored.shape().end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto shared = sizes.find(inputs[position].symbols.at(axis));
    if (shared != sizes.end()) shape[axis] = shared->second;
  }
  if (std::equal(shape.begin(), shape.end(), stored.shape().begin())) return stored;
  // Every element is the first one stored: zero, or the zero point of a quantized state.
  const ffi::Tensor zeros = NewTensor(shape, stored.dtype());
  char* const data = static_cast<char*>(zeros.data_ptr());
  const size_t bytes = ffi::GetDataSize(zeros), width = inputs[position].ElementBytes();
  std::memset(data, 0, bytes);
  for (size_t start = 0; start < bytes && ffi::GetDataSize(stored) > 0; start += width)
    std::memcpy(data + start, stored.data_ptr(), width);
  return zeros;
}

}  // namespace deploykit
