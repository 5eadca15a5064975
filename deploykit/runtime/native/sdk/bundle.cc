#include "bundle.h"

#include "loaded_image.h"

namespace deploykit {
namespace {

constexpr uint64_t kMaxManifestBytes = 64 << 20, kMaxLibraryBytes = 1 << 30;
constexpr long long kFormatVersion = 2;

Json ParseManifest(HashedFile file) {
  const std::string text = file.Text(file.left(), kMaxManifestBytes);
  Json manifest;
  try {
    manifest = Json::Parse(text);
    if (manifest["format_version"].Integer() > kFormatVersion) return manifest;
    const std::string stated = manifest["checksum"].text;
    manifest.positions.erase("checksum");
    const std::string canonical = manifest.Canonical();
    HashedFile checked(file.path(), canonical.data(), canonical.size());
    if (checked.Hash() != stated) throw std::runtime_error("its checksum is wrong");
  } catch (const std::runtime_error& fault) {
    throw Failure(DEPLOYKIT_DAMAGED, file.path() + " is damaged: " + fault.what());
  }
  return manifest;
}

Failure WrongHash(const HashedFile& file) {
  return Failure(DEPLOYKIT_DAMAGED, file.path() + " is damaged: its hash is not the manifest's");
}

}  // namespace

Bundle::Bundle(const std::string& folder) : folder_(folder + "/") { ReadManifest(); }

Bundle::Bundle(const deploykit_file* files, size_t count) : files_(files, files + count) {
  ReadManifest();
}

void Bundle::ReadManifest() {
  manifest_ = ParseManifest(OpenFile("manifest.json"));
  const std::string title = folder_.empty() ? "the bundle" : folder_.substr(0, folder_.size() - 1);
  const auto require = [&](const std::string& found, const std::string& own) {
    if (found != own)
      throw Failure(DEPLOYKIT_FOREIGN,
                    title + " is built for " + found + ", and this library for " + own);
  };
  // The formats differ only in what stays on the host.
  const long long version = manifest_["format_version"].Integer();
  if (version < 1 || version > kFormatVersion) {
    require("bundle format " + std::to_string(version),
            "bundle format " + std::to_string(kFormatVersion));
  }
  const Json& profile = manifest_["profile"];
  std::string target = profile["triple"].text + " " + profile["cpu"].text;
  for (const Json& feature : profile["features"].items) target += " " + feature.text;
  require(target, deploykit_own_target);
  require("TVM " + manifest_["versions"]["apache-tvm"].text, deploykit_own_runtime);
}

std::string Bundle::ReadLibrary() const {
  const std::string name = "model.so";
  HashedFile file = OpenFile(name);
  std::string content = file.Text(file.left(), kMaxLibraryBytes);
  if (file.Hash() == manifest_["files"][name].text) return content;
  const std::string stated =
      manifest_.positions.count("loaded_sha256") ? manifest_["loaded_sha256"].text : "";
  if (stated.empty() || HashLoadedImage(content) != stated) throw WrongHash(file);
  return content;
}

NamedTensors Bundle::ReadTensors(const std::string& name) const {
  HashedFile file = OpenFile(name);
  NamedTensors tensors = ReadTensorFile(file);
  if (file.Hash() != manifest_["files"][name].text) throw WrongHash(file);
  return tensors;
}

HashedFile Bundle::OpenFile(const std::string& name) const {
  if (!folder_.empty()) return HashedFile(folder_ + name);
  for (const deploykit_file& file : files_) {
    if (name == file.name) return HashedFile(name, file.data, file.bytes);
  }
  throw FileError(name + " is not among the files that were given");
}

}  // namespace deploykit
