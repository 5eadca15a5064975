#include "session.h"

#include <ffi/extra/module_internal.h>
#include <runtime/rpc/rpc_endpoint.h>
#include <sched.h>
#include <tvm/ffi/reflection/registry.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <system_error>

#include "elf_image.h"
#include "imports.h"

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

class DescriptorChannel final : public tvm::runtime::RPCChannel {
 public:
  DescriptorChannel(int input, int output) : input_(input), output_(output) {}

  size_t Send(const void* data, size_t size) final {
    return Retry([&] { return write(output_, data, size); });
  }
  size_t Recv(void* data, size_t size) final {
    return Retry([&] { return read(input_, data, size); });
  }

 private:
  template <typename Transfer>
  static size_t Retry(Transfer transfer) {
    ssize_t count;
    while ((count = transfer()) < 0) {
      // The endpoint's destructor sends too, and survives only TVM's own error type.
      if (errno != EINTR) TVM_FFI_THROW(ConnectionError) << std::generic_category().message(errno);
    }
    return count;
  }

  int input_;
  int output_;
};

class LoadedLibrary final : public ffi::Library {
 public:
  explicit LoadedLibrary(std::string_view file) : image_(file, ResolveImport) {
    image_.RunInitializers();
  }
  void* GetSymbol(const ffi::String& name) final { return image_.Find(name); }

 private:
  ElfImage image_;
};

// Uploads stay in memory, so a session needs no disk and leaves nothing behind.
std::map<std::string, ffi::Bytes> uploads;

ffi::Bytes Uploaded(const std::string& name) {
  auto found = uploads.find(name);
  if (found == uploads.end()) TVM_FFI_THROW(FileNotFoundError) << name << " was not uploaded";
  return found->second;
}

ffi::Module LoadUpload(const std::string& name) {
  ffi::Bytes file = Uploaded(name);
  try {
    return ffi::CreateLibraryModule(
        ffi::make_object<LoadedLibrary>(std::string_view(file.data(), file.size())));
  } catch (const std::runtime_error& fault) {
    TVM_FFI_THROW(LoadError) << "cannot load " << name << ": " << fault.what();
  }
}

// TVM reads the count when its pool starts, at the first parallel kernel.
void SetThreadCount(int count, bool overwrite) {
  setenv("TVM_NUM_THREADS", std::to_string(count).c_str(), overwrite);
}

void ChooseThreadDefaults() {
  // Left alone, TVM takes half of an x86 machine's cores, and pins every agent to the same ones.
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    SetThreadCount(CPU_COUNT(&allowed), false);
  }
  setenv("TVM_BIND_THREADS", "0", false);
}

void RegisterFunctions() {
  ffi::reflection::GlobalDef()
      .def("tvm.rpc.server.upload",
           [](const std::string& name, ffi::Bytes data) { uploads[name] = std::move(data); })
      .def("tvm.rpc.server.download", Uploaded)
      .def("tvm.rpc.server.remove", [](const std::string& name) { uploads.erase(name); })
      .def("tvm.rpc.server.load_module", LoadUpload)
      .def("deploykit.extensions", [] { return std::string("set_threads"); })
      .def("deploykit.set_threads", [](int count) { SetThreadCount(count, true); });
}

}  // namespace

int RunSession(int input, int output) {
  try {
    ChooseThreadDefaults();
    RegisterFunctions();
    auto channel = std::make_unique<DescriptorChannel>(input, output);
    tvm::runtime::RPCEndpoint::Create(std::move(channel), "deploykit", "")->ServerLoop();
    return EXIT_SUCCESS;
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "session ended: %s\n", fault.what());
    return EXIT_FAILURE;
  }
}

}  // namespace deploykit
