// Measures calls on the device, and each kernel of a run, so that profiling needs no special build.
#include <fcntl.h>
#include <sys/syscall.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/reflection/registry.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <string>
#include <utility>

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

int64_t Nanoseconds() {
  auto time = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::nanoseconds(time).count();
}

// QEMU's counter, in qemu/count.c, answers this system call through the pipe. -1 without it.
int64_t Instructions() {
  constexpr int kMarker = 0x7fffd0d0;
  static int ends[2];
  static const bool has_pipe = pipe2(ends, O_NONBLOCK) == 0;
  char digits[24] = {};
  if (!has_pipe) return -1;
  syscall(SYS_close, kMarker, ends[1]);
  return read(ends[0], digits, sizeof(digits) - 1) > 0 ? std::atoll(digits) : -1;
}

auto* meter = Nanoseconds;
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
    if (auto tensor = call[i].as<ffi::Tensor>()) {
      trace += " x";
      for (int64_t size : tensor->shape()) trace += std::to_string(size) + "x";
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

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("deploykit.can_count", [] { return Instructions() >= 0; })
      .def("deploykit.use_counter",
           [](bool counts) { meter = counts ? Instructions : Nanoseconds; })
      .def_packed("deploykit.measure", Measure)
      .def("deploykit.take_measured", [] { return std::exchange(measured, 0); })
      .def("deploykit.tracer", [] { return ffi::Function::FromPacked(Record); })
      .def("deploykit.take_trace", [] { return ffi::Bytes(std::exchange(trace, "")); });
}

}  // namespace
}  // namespace deploykit
