#include "elf_image.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <stdexcept>
#include <type_traits>

namespace deploykit {
namespace {

constexpr uint64_t kMaxImageBytes = uint64_t{1} << 30;
constexpr intptr_t kPackedRelocationsTag = 36;  // DT_RELR, which older elf.h files lack.

void Require(bool holds, const std::string& fault) {
  if (!holds) throw std::runtime_error(fault);
}

bool Fits(uint64_t offset, uint64_t size, uint64_t limit) {
  return offset <= limit && size <= limit - offset;
}

template <typename T>
T ReadFile(std::string_view file, uint64_t offset) {
  Require(Fits(offset, sizeof(T), file.size()), "it is truncated");
  T value;
  std::memcpy(&value, file.data() + offset, sizeof(T));
  return value;
}

std::string Hex(uint32_t value) {
  char text[11];
  std::snprintf(text, sizeof(text), "0x%08x", static_cast<unsigned>(value));
  return text;
}

std::string Mismatch(const char* what, const std::string& library, const std::string& device) {
  return std::string("its ") + what + " is " + library + ", but this device's is " + device;
}

elf::Header ReadHeader(std::string_view file) {
  Require(file.size() >= EI_NIDENT && file.substr(0, SELFMAG) == ELFMAG, "it is not an ELF file");
  auto bits = [](int id) { return id == ELFCLASS64 ? "64-bit" : "32-bit"; };
  auto order = [](int id) { return id == ELFDATA2MSB ? "big-endian" : "little-endian"; };
  Require(file[EI_CLASS] == elf::kClass,
          Mismatch("class", bits(file[EI_CLASS]), bits(elf::kClass)));
  Require(file[EI_DATA] == elf::kByteOrder,
          Mismatch("byte order", order(file[EI_DATA]), order(elf::kByteOrder)));
  auto header = ReadFile<elf::Header>(file, 0);
  Require(header.e_machine == elf::kMachine.id,
          Mismatch("machine", std::to_string(header.e_machine), std::to_string(elf::kMachine.id)));
  uint32_t abi = header.e_flags & elf::kMachine.abi_mask;
  Require(abi == elf::kMachine.abi_flags,
          Mismatch("ABI flags word", Hex(abi), Hex(elf::kMachine.abi_flags)));
  Require(header.e_type == ET_DYN, "it is not a shared library");
  Require(header.e_phentsize == sizeof(elf::Segment), "its program headers have the wrong size");
  return header;
}

// Makes the instruction cache see what was written as data. zig has no helper for two machines.
void PublishCode([[maybe_unused]] char* start, [[maybe_unused]] char* end) {
#if defined(__powerpc__)
  for (char* line = start; line < end + 16; line += 16) {
    __asm__ volatile("dcbst 0, %0; sync; icbi 0, %0" : : "r"(std::min(line, end - 1)) : "memory");
  }
  __asm__ volatile("sync; isync");
#elif !defined(__s390x__)
  __builtin___clear_cache(start, end);
#endif
}

#if defined(__mips__)
void CheckMipsFloatAbi(std::string_view file, const elf::Segment& segment) {
  constexpr uint8_t kAny = 0, kSoft = 3;
#if defined(__mips_soft_float)
  constexpr bool kDeviceIsSoft = true;
#else
  constexpr bool kDeviceIsSoft = false;
#endif
  auto name = [](bool soft) { return soft ? "soft" : "hard"; };
  auto abi = ReadFile<uint8_t>(file, uint64_t{segment.p_offset} + 7);
  Require(abi == kAny || (abi == kSoft) == kDeviceIsSoft,
          Mismatch("float ABI", name(abi == kSoft), name(kDeviceIsSoft)));
}
#endif

}  // namespace

ElfImage::ElfImage(std::string_view file, const Resolver& resolve) : memory_(nullptr, Unmapper{0}) {
  ReadSegments(file);
  MapSegments(file);
  ReadDynamicSection();
  LinkSymbols(resolve);
#if defined(__mips__)
  FillMipsOffsetTable();
#endif
  Relocate<elf::Rel>(Tag(DT_REL), Tag(DT_RELSZ));
  Relocate<elf::Rela>(Tag(DT_RELA), Tag(DT_RELASZ));
  if (Tag(DT_PLTREL) == DT_RELA) {
    Relocate<elf::Rela>(Tag(DT_JMPREL), Tag(DT_PLTRELSZ));
  } else {
    Relocate<elf::Rel>(Tag(DT_JMPREL), Tag(DT_PLTRELSZ));
  }
  Protect();
}

void ElfImage::Unmapper::operator()(char* start) const { munmap(start, size); }

void ElfImage::ReadSegments(std::string_view file) {
  elf::Header header = ReadHeader(file);
  Require(header.e_phoff <= file.size(), "it is truncated");
  uint64_t end = 0;
  for (uint64_t i = 0; i < header.e_phnum; ++i) {
    auto segment = ReadFile<elf::Segment>(file, header.e_phoff + i * sizeof(elf::Segment));
    Require(segment.p_type != PT_TLS, "it uses thread-local storage");
    if (segment.p_type == PT_DYNAMIC) dynamic_ = segment;
#if defined(__mips__)
    if (segment.p_type == PT_MIPS_ABIFLAGS) CheckMipsFloatAbi(file, segment);
#endif
    if (segment.p_type != PT_LOAD || segment.p_memsz == 0) continue;
    Require(Fits(segment.p_offset, segment.p_filesz, file.size()), "it is truncated");
    Require(segment.p_filesz <= segment.p_memsz && segment.p_vaddr >= end, "its segments overlap");
    Require(Fits(segment.p_vaddr, segment.p_memsz, kMaxImageBytes),
            "it needs more than 1 GiB of addresses");
    Require(segment.p_flags & PF_R, "a segment is not readable");
    end = segment.p_vaddr + segment.p_memsz;
    loads_.push_back(segment);
  }
  Require(!loads_.empty() && dynamic_.p_type == PT_DYNAMIC, "it has no dynamic section");
}

void ElfImage::MapSegments(std::string_view file) {
  size_t size = loads_.back().p_vaddr + loads_.back().p_memsz;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(start != MAP_FAILED, "the device has no memory for it");
  memory_ = {static_cast<char*>(start), Unmapper{size}};
  for (const elf::Segment& load : loads_) {
    file.copy(memory_.get() + load.p_vaddr, load.p_filesz, load.p_offset);
  }
}

void ElfImage::ReadDynamicSection() {
  for (size_t i = 0; i < dynamic_.p_memsz / sizeof(elf::Dynamic); ++i) {
    auto entry = Load<elf::Dynamic>(dynamic_.p_vaddr, i);
    if (entry.d_tag == DT_NULL) break;
    tags_[entry.d_tag] = entry.d_un.d_val;
  }
  Require(!tags_.count(kPackedRelocationsTag), "it uses packed relocations (RELR)");
  Require(tags_.count(DT_SYMTAB) && tags_.count(DT_STRTAB), "it has no symbol table");
}

// Only a hash table says how long the symbol table is.
size_t ElfImage::CountSymbols() const {
  uint64_t table = Tag(DT_GNU_HASH);
  if (!table && Tag(DT_HASH)) return Load<uint32_t>(Tag(DT_HASH), 1);
  Require(table != 0, "it has no symbol hash table");
  uint64_t bucket_count = Load<uint32_t>(table, 0);
  uint64_t first_hashed = Load<uint32_t>(table, 1);
  uint64_t buckets = table + 16 + uint64_t{Load<uint32_t>(table, 2)} * sizeof(uintptr_t);
  uint64_t last = 0;
  for (uint64_t i = 0; i < bucket_count; ++i) {
    last = std::max<uint64_t>(last, Load<uint32_t>(buckets, i));
  }
  if (last < first_hashed) return first_hashed;
  while (!(Load<uint32_t>(buckets, bucket_count + last - first_hashed) & 1)) ++last;
  return last + 1;
}

void ElfImage::LinkSymbols(const Resolver& resolve) {
  std::string missing;
  for (size_t i = 0, count = CountSymbols(); i < count; ++i) {
    auto symbol = Load<elf::Symbol>(Tag(DT_SYMTAB), i);
    std::string name(Name(symbol.st_name));
    Require(ELF32_ST_TYPE(symbol.st_info) != STT_GNU_IFUNC, name + " is an indirect function");
    void* address = nullptr;
    if (symbol.st_shndx == SHN_ABS) {
      address = reinterpret_cast<void*>(symbol.st_value);
    } else if (symbol.st_shndx != SHN_UNDEF) {
      // An odd address marks a Thumb function; its bytes start one earlier.
      Span(symbol.st_value & ~uintptr_t{1}, symbol.st_size);
      address = exports_[name] = memory_.get() + symbol.st_value;
    } else if (i != 0) {
      address = resolve(name);
      if (!address && ELF32_ST_BIND(symbol.st_info) != STB_WEAK) missing += " " + name;
    }
    symbol_addresses_.push_back(reinterpret_cast<uintptr_t>(address));
  }
  Require(missing.empty(), "it needs symbols that the agent lacks:" + missing);
}

template <typename Entry>
void ElfImage::Relocate(uintptr_t table, uintptr_t size) {
  constexpr bool kExplicitAddend = std::is_same_v<Entry, elf::Rela>;
  for (size_t i = 0; i < size / sizeof(Entry); ++i) {
    auto entry = Load<Entry>(table, i);
    uint32_t type = elf::RelocationType(entry.r_info);
    uint32_t symbol = elf::RelocationSymbol(entry.r_info);
    if (type == 0) continue;
    Require(symbol < symbol_addresses_.size(), "a relocation names no symbol");
    uintptr_t value = Load<uintptr_t>(entry.r_offset);
    if constexpr (kExplicitAddend) value = entry.r_addend;
#if defined(__mips__)
    if (type == elf::kMipsRelocation)
      type = symbol ? elf::kMachine.absolute : elf::kMachine.relative;
#endif
    if (type == elf::kMachine.relative) {
      value += reinterpret_cast<uintptr_t>(memory_.get());
    } else if (type == elf::kMachine.absolute) {
      value += symbol_addresses_[symbol];
    } else {
      Require(type == elf::kMachine.global_data || type == elf::kMachine.jump_slot,
              "it uses relocation type " + std::to_string(type));
      value = symbol_addresses_[symbol] + (kExplicitAddend ? value : 0);
    }
    std::memcpy(Span(entry.r_offset, sizeof(value), PF_W), &value, sizeof(value));
  }
}

#if defined(__mips__)
// Local entries hold offsets. The rest stand for the last symbols of the symbol table, in order.
void ElfImage::FillMipsOffsetTable() {
  uint64_t locals = Tag(DT_MIPS_LOCAL_GOTNO), first_symbol = Tag(DT_MIPS_GOTSYM);
  Require(first_symbol <= symbol_addresses_.size(), "its offset table names no symbol");
  for (uint64_t i = 0; i < locals + symbol_addresses_.size() - first_symbol; ++i) {
    uintptr_t value =
        i < locals ? Load<uintptr_t>(Tag(DT_PLTGOT), i) + reinterpret_cast<uintptr_t>(memory_.get())
                   : symbol_addresses_[first_symbol + i - locals];
    std::memcpy(Span(Tag(DT_PLTGOT) + i * sizeof(value), sizeof(value), PF_W), &value,
                sizeof(value));
  }
}
#endif

void ElfImage::Protect() const {
  size_t page = sysconf(_SC_PAGESIZE);
  size_t page_count = (memory_.get_deleter().size + page - 1) / page;
  std::vector<uint8_t> rights(page_count, PROT_NONE);
  for (const elf::Segment& load : loads_) {
    for (size_t i = load.p_vaddr / page; i * page < load.p_vaddr + load.p_memsz; ++i) {
      rights[i] |= PROT_READ | (load.p_flags & PF_W ? PROT_WRITE : 0) |
                   (load.p_flags & PF_X ? PROT_EXEC : 0);
      Require(!(rights[i] & PROT_WRITE && rights[i] & PROT_EXEC),
              "a page would be both writable and executable");
    }
    char* start = memory_.get() + load.p_vaddr;
    if (load.p_flags & PF_X) PublishCode(start, start + load.p_memsz);
  }
  for (size_t first = 0, end = 0; first < page_count; first = end) {
    while (end < page_count && rights[end] == rights[first]) ++end;
    if (mprotect(memory_.get() + first * page, (end - first) * page, rights[first]) != 0) {
      throw std::runtime_error(std::string("mprotect refused it: ") + std::strerror(errno));
    }
  }
}

void ElfImage::RunInitializers() const {
  auto call = [this](uintptr_t offset) { reinterpret_cast<void (*)()>(Span(offset, 1, PF_X))(); };
  if (Tag(DT_INIT)) call(Tag(DT_INIT));
  for (size_t i = 0; i < Tag(DT_INIT_ARRAYSZ) / sizeof(uintptr_t); ++i) {
    call(Load<uintptr_t>(Tag(DT_INIT_ARRAY), i) - reinterpret_cast<uintptr_t>(memory_.get()));
  }
}

void* ElfImage::Find(const std::string& name) const {
  auto found = exports_.find(name);
  return found == exports_.end() ? nullptr : found->second;
}

uintptr_t ElfImage::Tag(intptr_t tag) const {
  auto found = tags_.find(tag);
  return found == tags_.end() ? 0 : found->second;
}

std::string_view ElfImage::Name(uintptr_t offset) const {
  std::string_view names(Span(Tag(DT_STRTAB), Tag(DT_STRSZ)), Tag(DT_STRSZ));
  size_t end = names.find('\0', offset);
  Require(end != std::string_view::npos, "a symbol's name is out of bounds");
  return names.substr(offset, end - offset);
}

char* ElfImage::Span(uint64_t address, uint64_t size, uint32_t flags) const {
  for (const elf::Segment& load : loads_) {
    if (address >= load.p_vaddr && Fits(address - load.p_vaddr, size, load.p_memsz) &&
        (load.p_flags & flags) == flags) {
      return memory_.get() + address;
    }
  }
  throw std::runtime_error(flags & PF_W ? "a relocation is outside its writable segments"
                                        : "a table or symbol is out of bounds");
}

template <typename T>
T ElfImage::Load(uint64_t address, uint64_t index) const {
  T value;
  std::memcpy(&value, Span(address + index * sizeof(T), sizeof(T)), sizeof(T));
  return value;
}

}  // namespace deploykit
