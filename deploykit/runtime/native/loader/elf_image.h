// A loader for kernel libraries. A static executable has no dlopen, and this one also needs no
// file, so it works where the temporary folder is full or mounted noexec.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "elf_target.h"

namespace deploykit {

class ElfImage {
 public:
  // Returns the address of an imported symbol, or null.
  using Resolver = std::function<void*(std::string_view)>;

  // Maps and links `file` without running any of it. Throws std::runtime_error with the cause.
  ElfImage(std::string_view file, const Resolver& resolve);

  void RunInitializers() const;
  void* Find(const std::string& name) const;

 private:
  struct Unmapper {
    size_t size;
    void operator()(char* start) const;
  };

  void ReadSegments(std::string_view file);
  void MapSegments(std::string_view file);
  void ReadDynamicSection();
  size_t CountSymbols() const;
  void LinkSymbols(const Resolver& resolve);
  template <typename Entry>
  void Relocate(uintptr_t table, uintptr_t size);
  void FillMipsOffsetTable();
  void Protect() const;

  uintptr_t Tag(intptr_t tag) const;
  std::string_view Name(uintptr_t offset) const;
  // The mapped bytes at `address`, which must lie whole in one segment that has `flags`.
  char* Span(uint64_t address, uint64_t size, uint32_t flags = 0) const;
  template <typename T>
  T Load(uint64_t address, uint64_t index = 0) const;

  std::unique_ptr<char, Unmapper> memory_;
  std::vector<elf::Segment> loads_;
  elf::Segment dynamic_{};
  std::map<intptr_t, uintptr_t> tags_;
  std::vector<uintptr_t> symbol_addresses_;
  std::map<std::string, void*> exports_;
};

}  // namespace deploykit
