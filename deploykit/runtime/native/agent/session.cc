#include "session.h"

#include <runtime/rpc/rpc_endpoint.h>
#include <tvm/ffi/reflection/registry.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <optional>
#include <string>

#include "loader/module.h"
#include "system/thread_pool.h"
#include "weights.h"

namespace deploykit {
namespace {

namespace ffi = tvm::ffi;

unsigned longest_silence;

class DescriptorChannel final : public tvm::runtime::RPCChannel {
 public:
  DescriptorChannel(int input, int output) : input_(input), output_(output) {}

  size_t Send(const void* data, size_t size) final {
    return Retry([&] { return write(output_, data, size); });
  }
  size_t Recv(void* data, size_t size) final {
    // Until the next request comes, the workers have nothing to spin for.
    serving_.reset();
    const size_t count = Retry([&] { return read(input_, data, size); });
    serving_.emplace();
    return count;
  }

 private:
  // The alarm ends the process, whether the client has vanished or a kernel never returns.
  template <typename Transfer>
  static size_t Retry(Transfer transfer) {
    ssize_t count;
    while ((count = transfer()) < 0) {
      // The endpoint's destructor sends too, and survives only TVM's own error type.
      if (errno != EINTR) TVM_FFI_THROW(ConnectionError) << std::strerror(errno);
    }
    alarm(longest_silence);
    return count;
  }

  int input_;
  int output_;
  std::optional<RunInProgress> serving_;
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
    return LoadModule({file.data(), file.size()});
  } catch (const std::runtime_error& fault) {
    TVM_FFI_THROW(LoadError) << "cannot load " << name << ": " << fault.what();
  }
}

void RegisterFunctions() {
  ffi::reflection::GlobalDef()
      .def("tvm.rpc.server.upload",
           [](const std::string& name, ffi::Bytes data) { uploads[name] = std::move(data); })
      .def("tvm.rpc.server.download", Uploaded)
      .def("tvm.rpc.server.remove", [](const std::string& name) { uploads.erase(name); })
      .def("tvm.rpc.server.load_module", LoadUpload)
      .def("deploykit.extensions",
           [] { return std::string("fact files measure set_threads set_timeout tracer weights"); })
      .def("deploykit.set_threads", SetThreadCount)
      .def("runtime.NumThreads", ThreadCount)
      .def_packed("runtime.config_threadpool",
                  [](ffi::PackedArgs call, ffi::Any*) {
                    // The first argument chooses cores, which is left to the kernel.
                    SetThreadCount(call.size() > 1 ? call[1].cast<int>() : 0);
                  })
      .def("deploykit.set_timeout", [](int seconds) { longest_silence = seconds; });
}

}  // namespace

int RunSession(int input, int output, const Options& options) {
  try {
    alarm(longest_silence = options.timeout);
    RegisterFunctions();
    RegisterWeightFunctions(options);
    auto channel = std::make_unique<DescriptorChannel>(input, output);
    // Never destroyed: that would send the client a goodbye before the supervisor says why.
    auto* endpoint =
        new auto(tvm::runtime::RPCEndpoint::Create(std::move(channel), "deploykit", ""));
    (*endpoint)->ServerLoop();
    return EXIT_SUCCESS;
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "%s\n", fault.what());
    return EXIT_FAILURE;
  }
}

}  // namespace deploykit
