// The VM marks ranges for NVIDIA's profiler. A CPU runtime has nobody to tell.
#pragma once

namespace tvm::support {

struct NVTXScopedRange {
  template <typename Name>
  explicit NVTXScopedRange(const Name&) {}
};

}  // namespace tvm::support
