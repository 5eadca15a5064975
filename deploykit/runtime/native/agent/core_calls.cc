// Gives a session the file operations and the facts of core/.
#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <tvm/ffi/reflection/registry.h>

#include <cstdio>
#include <string>
#include <utility>
#include <vector>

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

std::string Taken(Buffer* buffer) {
  const std::string content(buffer->bytes, buffer->bytes + buffer->size);
  release(buffer);
  return content;
}

// Under qemu-user the kernel's figures are QEMU's own, but this list of mappings is the program's.
size_t ResidentBytes() {
  const size_t page = getauxval(AT_PAGESZ);
  Buffer list = {};
  read_to_end(open("/proc/self/maps", O_RDONLY), &list);
  const std::string maps = Taken(&list);
  size_t total = 0;
  for (size_t at = 0; at < maps.size(); at = maps.find('\n', at) + 1) {
    unsigned long start, end;
    char readable;
    if (std::sscanf(&maps[at], "%lx-%lx %c", &start, &end, &readable) != 3) break;
    std::vector<unsigned char> pages(readable == 'r' ? (end - start + page - 1) / page : 0);
    if (!pages.empty() && mincore(reinterpret_cast<void*>(start), end - start, pages.data()) == 0) {
      for (unsigned char flags : pages) total += flags & 1 ? page : 0;
    }
    if (maps.find('\n', at) == std::string::npos) break;
  }
  return total;
}

ffi::Bytes Fact(const std::string& name) {
  if (name == "resident") return std::to_string(ResidentBytes());
  Buffer fact = {};
  read_fact(name.c_str(), &fact);
  return Taken(&fact);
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
