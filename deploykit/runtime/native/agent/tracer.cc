// An instrument for TVM's VM that times each kernel, so that profiling needs no special build.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <unistd.h>

#include <chrono>
#include <string>
#include <utility>

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

// A line for each call: the name, the start and the end in nanoseconds, and each tensor's shape.
std::string trace;

std::string Now() {
  auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::to_string(std::chrono::nanoseconds(time).count());
}

// The VM passes the callee, its name, whether the call is still to come, its result and arguments.
void Record(ffi::PackedArgs call, ffi::Any*) {
  auto name = call[1].cast<std::string>();
  if (name.rfind("vm.builtin.", 0) == 0) return;
  if (call[2].cast<bool>()) {
    trace += name + " " + Now();
    return;
  }
  trace += " " + Now();
  for (int i = 4; i < call.size(); ++i) {
    if (auto tensor = call[i].as<ffi::Tensor>()) {
      trace += " x";
      for (int64_t size : tensor->shape()) trace += std::to_string(size) + "x";
    }
  }
  trace += "\n";
}

// QEMU's instruction counter, in qemu/count.c, notes its total at each of these system calls.
void MarkedCall(ffi::Function function, ffi::String argument) {
  constexpr int kMarker = 0x7fffd0d0;
  close(kMarker);
  function(argument);
  close(kMarker);
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("deploykit.tracer", [] { return ffi::Function::FromPacked(Record); })
      .def("deploykit.marked_call", MarkedCall)
      .def("deploykit.take_trace", [] { return ffi::Bytes(std::exchange(trace, "")); });
}

}  // namespace
}  // namespace deploykit
