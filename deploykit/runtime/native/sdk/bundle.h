// A bundle's files, with its manifest checked against itself and against this library's target.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "deploykit.h"
#include "json.h"
#include "tensor_file.h"

// Defined in a file that is written for each profile.
extern "C" const char deploykit_own_target[], deploykit_own_runtime[];

namespace deploykit {

struct Failure : std::runtime_error {
  Failure(int code, const std::string& message) : runtime_error(message), code(code) {}
  int code;
};

class Bundle {
 public:
  explicit Bundle(const std::string& folder);
  // The files must outlive it.
  Bundle(const deploykit_file* files, size_t count);

  const Json& manifest() const { return manifest_; }
  // model.so, which may have been stripped.
  std::string ReadLibrary() const;
  NamedTensors ReadTensors(const std::string& name) const;

 private:
  void ReadManifest();
  HashedFile OpenFile(const std::string& name) const;

  std::string folder_;  // With a slash at its end, or empty if the files are in memory.
  std::vector<deploykit_file> files_;
  Json manifest_;
};

}  // namespace deploykit
