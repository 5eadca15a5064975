#include "loaded_image.h"

#include <cstddef>
#include <cstring>
#include <string_view>
#include <vector>

#include "hashed_file.h"
#include "loader/elf_target.h"

namespace deploykit {

std::string HashLoadedImage(std::string file) {
  const auto holds = [&](uint64_t offset, uint64_t size) {
    return offset <= file.size() && size <= file.size() - offset;
  };
  elf::Header header;
  if (!holds(0, sizeof(header))) return "";
  std::memcpy(&header, file.data(), sizeof(header));
  const size_t table_bytes = header.e_phnum * sizeof(elf::Segment);
  if (!table_bytes || !holds(header.e_phoff, table_bytes)) return "";
  std::vector<elf::Segment> segments(header.e_phnum);
  std::memcpy(segments.data(), file.data() + header.e_phoff, table_bytes);

  std::string image = file.substr(0, offsetof(elf::Header, e_version));
  image += std::to_string(header.e_flags) + "\n";
  std::memset(file.data(), 0, header.e_phoff + table_bytes);
  for (const elf::Segment& segment : segments) {
    if (segment.p_type != PT_LOAD && segment.p_type != PT_DYNAMIC) continue;
    if (!holds(segment.p_offset, segment.p_filesz)) return "";
    std::string_view stored(file.data() + segment.p_offset, segment.p_filesz);
    stored = stored.substr(0, stored.find_last_not_of('\0') + 1);
    image += std::to_string(segment.p_type) + " " + std::to_string(segment.p_vaddr) + " " +
             std::to_string(segment.p_memsz) + " " + std::to_string(segment.p_flags) + " " +
             std::to_string(stored.size()) + "\n";
    image += stored;
    // A damaged table could name the same bytes many times.
    if (image.size() / 4 > file.size()) return "";
  }
  return HashedFile("", image.data(), image.size()).Hash();
}

}  // namespace deploykit
