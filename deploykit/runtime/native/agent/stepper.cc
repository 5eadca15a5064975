// Runs a model one kernel at a time, so that a client can read each kernel's real arguments.
// The VM runs in a thread of its own, which waits after each kernel.
#include <semaphore.h>
#include <tvm/ffi/reflection/registry.h>

#include <exception>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

sem_t may_run, has_paused;
std::string kernel;  // Empty once the run has ended.
std::vector<ffi::Any> arguments;
std::exception_ptr failure;

void Await(sem_t* signal) {
  while (sem_wait(signal) != 0) {
  }
}

// The VM passes the callee, its name, whether the call is still to come, its result and arguments.
void Pause(ffi::PackedArgs call, ffi::Any*) {
  auto name = call[1].cast<std::string>();
  if (call[2].cast<bool>() || name.rfind("vm.builtin.", 0) == 0) return;
  kernel = name;
  arguments.assign(call.data() + 4, call.data() + call.size());
  sem_post(&has_paused);
  Await(&may_run);
}

void Start(ffi::Function invoke, ffi::String entry) {
  sem_init(&may_run, 0, 0);
  sem_init(&has_paused, 0, 0);
  std::thread([=] {
    Await(&may_run);
    try {
      invoke(entry);
    } catch (...) {
      failure = std::current_exception();
    }
    kernel.clear();
    arguments.clear();
    sem_post(&has_paused);
  }).detach();
}

std::string Next() {
  sem_post(&may_run);
  Await(&has_paused);
  if (failure) std::rethrow_exception(std::exchange(failure, nullptr));
  return kernel;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef()
      .def("deploykit.stepper", [] { return ffi::Function::FromPacked(Pause); })
      .def("deploykit.steps.start", Start)
      .def("deploykit.steps.next", Next)
      .def("deploykit.steps.argument",
           [](size_t index) { return index < arguments.size() ? arguments[index] : ffi::Any(); });
}

}  // namespace
}  // namespace deploykit
