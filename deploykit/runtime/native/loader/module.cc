#include "module.h"

#include <ffi/extra/module_internal.h>

#include "elf_image.h"
#include "imports.h"

namespace deploykit {
namespace {

class LoadedLibrary final : public tvm::ffi::Library {
 public:
  explicit LoadedLibrary(std::string_view file) : image_(file, ResolveImport) {
    image_.RunInitializers();
  }
  void* GetSymbol(const tvm::ffi::String& name) final { return image_.Find(name); }

 private:
  ElfImage image_;
};

}  // namespace

tvm::ffi::Module LoadModule(std::string_view file) {
  return tvm::ffi::CreateLibraryModule(tvm::ffi::make_object<LoadedLibrary>(file));
}

}  // namespace deploykit
