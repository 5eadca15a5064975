// Gives a session the file operations and the facts of core/.
#include <tvm/ffi/reflection/registry.h>

#include <string>
#include <utility>

extern "C" {
#include "core/files.h"
#include "core/machine.h"
}

namespace deploykit {
namespace core_calls {

namespace ffi = tvm::ffi;

// The reply to the call that is under way.
ffi::Any* reply;
std::string fault;

void Call(const Function& function, ffi::PackedArgs call, ffi::Any* result) {
  if (call.size() > kMostArguments) TVM_FFI_THROW(TypeError) << "too many arguments";
  // One that is left out is zero, and empty.
  std::string texts[kMostArguments];
  Value given[kMostArguments] = {};
  for (int i = 0; i < kMostArguments; ++i) {
    if (i < call.size()) {
      const auto number = call[i].try_cast<int64_t>();
      if (number) given[i].number = *number;
      if (!number) texts[i] = call[i].cast<std::string>();
    }
    given[i].bytes = texts[i].data();
    given[i].size = texts[i].size();
  }
  reply = result;
  function.call(given, call.size());
  if (!fault.empty()) TVM_FFI_THROW(OSError) << std::exchange(fault, "");
}

ffi::Bytes Fact(const std::string& name) {
  Buffer fact = {};
  read_fact(name.c_str(), &fact);
  const std::string content(fact.bytes, fact.bytes + fact.size);
  release(&fact);
  return content;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("deploykit.fact", Fact);
  for (const Function* function = kFileFunctions; function->name; ++function) {
    ffi::reflection::GlobalDef().def_packed(
        function->name,
        [function](ffi::PackedArgs call, ffi::Any* result) { Call(*function, call, result); });
  }
}

}  // namespace core_calls
}  // namespace deploykit

void reply_number(int64_t number) { *deploykit::core_calls::reply = number; }

void reply_bytes(const void* bytes, size_t size) {
  *deploykit::core_calls::reply =
      tvm::ffi::Bytes(size ? static_cast<const char*>(bytes) : "", size);
}

void reply_error(const char* subject, const char* cause) {
  deploykit::core_calls::fault = std::string(subject) + ": " + cause;
}
