#include "bundle.h"

#include <cstdlib>
#include <new>

#include "deploykit.h"
#include "params.h"

namespace deploykit {
namespace {

constexpr uint64_t kMaxManifestBytes = 64 << 20, kMaxLibraryBytes = 1 << 30;
constexpr long long kFormatVersion = 1;

struct Aligned {
  void AllocData(DLTensor* tensor) {
    if (posix_memalign(&tensor->data, 64, tvm::ffi::GetDataSize(*tensor) + 1))
      throw std::bad_alloc();
  }
  void FreeData(DLTensor* tensor) { std::free(tensor->data); }
};

void CheckHash(HashedFile& file, const std::string& path, const std::string& hash) {
  if (file.Hash() != hash)
    throw Failure(DEPLOYKIT_DAMAGED, path + " is damaged: its hash is not the manifest's");
}

Json ReadManifest(const std::string& path) {
  HashedFile file(path);
  const std::string text = file.Text(file.left(), kMaxManifestBytes);
  Json manifest;
  try {
    manifest = Json::Parse(text);
    if (manifest["format_version"].Integer() > kFormatVersion) return manifest;
    const std::string stated = manifest["checksum"].text;
    manifest.positions.erase("checksum");
    Sha256 checksum;
    checksum.Add(manifest.Canonical());
    if (checksum.Finish() != stated) throw std::runtime_error("its checksum is wrong");
  } catch (const std::runtime_error& fault) {
    throw Failure(DEPLOYKIT_DAMAGED, path + " is damaged: " + fault.what());
  }
  return manifest;
}

}  // namespace

tvm::ffi::Tensor NewTensor(const std::vector<int64_t>& shape, DLDataType dtype) {
  return tvm::ffi::Tensor::FromNDAlloc(Aligned(), {shape.data(), shape.size()}, dtype, {kDLCPU, 0});
}

NamedTensors ReadTensorFile(const std::string& path, const std::string* hash) {
  HashedFile file(path);
  NamedTensors tensors;
  ReadParams(file, [&](const Parameter& found) {
    tensors.emplace_back(found.name, NewTensor(found.shape, {found.type_code, found.bits, 1}));
    return tensors.back().second.data_ptr();
  });
  if (hash) CheckHash(file, path, *hash);
  return tensors;
}

Bundle::Bundle(const std::string& folder)
    : folder_(folder + "/"), manifest_(ReadManifest(folder_ + "manifest.json")) {
  const auto require = [&](const std::string& found, const std::string& own) {
    if (found != own)
      throw Failure(DEPLOYKIT_FOREIGN,
                    folder + " is built for " + found + ", and this library for " + own);
  };
  require("bundle format " + manifest_["format_version"].source,
          "bundle format " + std::to_string(kFormatVersion));
  const Json& profile = manifest_["profile"];
  std::string target = profile["triple"].text + " " + profile["cpu"].text;
  for (const Json& feature : profile["features"].items) target += " " + feature.text;
  require(target, deploykit_own_target);
  require("TVM " + manifest_["versions"]["apache-tvm"].text, deploykit_own_runtime);
}

std::string Bundle::Read(const std::string& name) const {
  HashedFile file(folder_ + name);
  std::string content = file.Text(file.left(), kMaxLibraryBytes);
  CheckHash(file, folder_ + name, manifest_["files"][name].text);
  return content;
}

NamedTensors Bundle::ReadTensors(const std::string& name) const {
  return ReadTensorFile(folder_ + name, &manifest_["files"][name].text);
}

}  // namespace deploykit
