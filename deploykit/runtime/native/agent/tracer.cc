// Measures calls on the device, and each kernel of a run, so that profiling needs no special build.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>

#include <string>
#include <utility>

#include "system/thread_pool.h"

extern "C" {
#include "core/machine.h"
}

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

auto* meter = nanoseconds;
int64_t measured;

// A line for each call: the name, the meter at its start and end, and each tensor's shape.
std::string trace;

// The VM passes the callee, its name, whether the call is still to come, its result and arguments.
void Record(ffi::PackedArgs call, ffi::Any*) {
  static int64_t start;
  static bool is_kernel;
  if (call[2].cast<bool>()) {
    is_kernel = call[1].cast<std::string>().rfind("vm.builtin.", 0) != 0;
    if (is_kernel) start = meter();
    return;
  }
  if (!is_kernel) return;
  const int64_t end = meter();
  trace += call[1].cast<std::string>() + " " + std::to_string(start) + " " + std::to_string(end);
  for (int i = 4; i < call.size(); ++i) {
    if (auto tensor = call[i].try_cast<DLTensor*>()) {
      trace += " x";
      for (int axis = 0; axis < (*tensor)->ndim; ++axis)
        trace += std::to_string((*tensor)->shape[axis]) + "x";
    }
  }
  trace += "\n";
}

// Calls its first argument with the others.
void Measure(ffi::PackedArgs call, ffi::Any* result) {
  auto function = call[0].cast<ffi::Function>();
  const int64_t start = meter();
  function.CallPacked(call.Slice(1), result);
  measured += meter() - start;
}

void UseCounter(bool counts) {
  meter = counts ? instructions : nanoseconds;
  RunTasksInTurn(counts ? announce_task : nullptr);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("deploykit.can_count", [] { return instructions() >= 0; })
      .def("deploykit.use_counter", UseCounter)
      .def_packed("deploykit.measure", Measure)
      .def("deploykit.take_measured", [] { return std::exchange(measured, 0); })
      .def("deploykit.tracer", [] { return ffi::Function::FromPacked(Record); })
      .def("deploykit.take_trace", [] { return ffi::Bytes(std::exchange(trace, "")); });
}

}  // namespace
}  // namespace deploykit
