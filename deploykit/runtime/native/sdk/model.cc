#include "model.h"

#include <tvm/ffi/dtype.h>

#include <algorithm>

#include "loader/module.h"
#include "registry_lock.h"

namespace deploykit {
namespace {

std::vector<Port> ReadPorts(const Json& specs) {
  std::vector<Port> ports;
  for (const Json& spec : specs.items) {
    ports.push_back({spec["name"].text, spec["dtype"].text, {}, {}});
    for (const Json& size : spec["shape"].items) {
      ports.back().shape.push_back(size.kind == '"' ? -1 : size.Integer());
      ports.back().symbols.push_back(size.text);
    }
  }
  return ports;
}

std::vector<State> ReadStates(const Bundle& bundle, size_t input_count) {
  const Json& manifest = bundle.manifest();
  if (!manifest.positions.count("state") || manifest["state"].items.empty()) return {};
  const NamedTensors values = bundle.ReadTensors("state.params");
  const std::vector<Json>& entries = manifest["state"].items;
  std::vector<State> states;
  for (const Json& entry : entries) {
    const std::string& name = entry["input"].text;
    const auto value = std::find_if(values.begin(), values.end(),
                                    [&](const auto& named) { return named.first == name; });
    const size_t argument = entry["input_index"].Integer();
    if (value == values.end() || argument >= input_count + entries.size())
      throw std::runtime_error("the bundle's state '" + name + "' is damaged");
    states.push_back(
        {argument, static_cast<size_t>(entry["output_index"].Integer()), value->second});
  }
  return states;
}

}  // namespace

size_t Port::ElementBytes() const { return (tvm::ffi::StringToDLDataType(dtype).bits + 7) / 8; }

Model::Model(const Bundle& bundle)
    : inputs(ReadPorts(bundle.manifest()["inputs"])),
      outputs(ReadPorts(bundle.manifest()["outputs"])),
      weights(bundle.ReadTensors("model.params")),
      states(ReadStates(bundle, inputs.size())),
      argument_count(inputs.size()) {
  const Json& limits = bundle.manifest()["max_sizes"];
  for (const auto& entry : limits.positions) max_sizes[entry.first] = limits[entry.first].Integer();
  for (const State& state : states) argument_count = std::max(argument_count, state.argument + 1);
  const std::string code = bundle.ReadLibrary();
  const RegistryLock lock;
  library = LoadModule(code);
}

void Model::CheckShape(const Port& input, tvm::ffi::ShapeView shape) const {
  const auto refuse = [&](const std::string& fault) {
    throw Failure(DEPLOYKIT_BAD_ARGUMENT, "input '" + input.name + "' " + fault);
  };
  if (shape.size() != input.shape.size())
    refuse("must have " + std::to_string(input.shape.size()) + " dimensions");
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const auto limit = max_sizes.find(input.symbols[axis]);
    const int64_t size = shape[axis], most = limit == max_sizes.end() ? INT32_MAX : limit->second;
    const bool fits = input.shape[axis] < 0 ? 0 <= size && size <= most : size == input.shape[axis];
    if (!fits)
      refuse("cannot have size " + std::to_string(size) + " on axis " + std::to_string(axis));
  }
}

}  // namespace deploykit
