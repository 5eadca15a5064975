// The `run` of a release that holds a bundle: the SDK's model, as core/release.h wants it.
#include <tvm/ffi/dtype.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "sdk/deploykit.hpp"
#include "sdk/hashed_file.h"
#include "sdk/json.h"

extern "C" {
#include "core/release.h"
}

namespace {

// No exception may pass through the C that calls these.
template <typename Action>
auto OrFail(Action action) {
  try {
    return action();
  } catch (const std::exception& fault) {
    fail(nullptr, fault.what());
  }
}

deploykit::Model& ReleasedModel() {
  static auto* model = new deploykit::Model(release_folder());
  return *model;
}

TensorList Run(TensorList inputs) {
  deploykit::Model& model = ReleasedModel();
  for (const NamedTensor* input = inputs.items; input < inputs.items + inputs.count; ++input) {
    const std::string dtype = tvm::ffi::DLDataTypeToString({input->type_code, input->type_bits, 1});
    model.Set({input->name, dtype.c_str(), input->rank, input->shape, input->data, input->size});
  }
  model.Run();
  static std::vector<NamedTensor> outputs;
  outputs.clear();
  for (const deploykit_tensor& described : model.Outputs()) {
    const deploykit_tensor output = model.Get(described.name);
    const DLDataType type = tvm::ffi::StringToDLDataType(output.dtype);
    outputs.push_back({described.name, const_cast<int64_t*>(output.shape),
                       const_cast<void*>(output.data), output.bytes,
                       static_cast<uint8_t>(output.rank), type.code, type.bits});
  }
  return {outputs.data(), outputs.size()};
}

deploykit::Json ReadRecord() {
  deploykit::HashedFile file(std::string(release_folder()) + "/release.json");
  return deploykit::Json::Parse(file.Text(file.left(), 1 << 24));
}

Limits RecordedLimits(int step, const char* output) {
  static const deploykit::Json record = ReadRecord();
  const deploykit::Json& by_output =
      step == kRecordedCase ? record["limits"] : record["stream_limits"].items.at(step);
  const auto limit = [&](const char* name) {
    return std::atof(by_output[output][name].source.c_str());
  };
  return {limit("rtol"), limit("atol"), limit("noise_rms"), limit("noise_largest")};
}

}  // namespace

void reset_model() {
  OrFail([] { ReleasedModel().Reset(); });
}

TensorList run_model(TensorList inputs) {
  return OrFail([&] { return Run(inputs); });
}

Limits limits_of(int step, const char* output) {
  return OrFail([&] { return RecordedLimits(step, output); });
}

int main(int count, char** words) { return run_release(count, words); }
