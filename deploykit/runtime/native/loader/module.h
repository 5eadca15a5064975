// Makes a TVM module of a kernel library that is held in memory.
#pragma once

#include <tvm/ffi/extra/module.h>

#include <string_view>

namespace deploykit {

// Throws std::runtime_error with the cause.
tvm::ffi::Module LoadModule(std::string_view file);

}  // namespace deploykit
