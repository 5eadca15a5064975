// libFuzzer entry points for the agent's own parsers. scripts/fuzz builds one program for each.
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "agent/weight_cache.h"
#include "agent/weight_index.h"
#include "agent/wire.h"
#include "loader/elf_image.h"
#include "sdk/json.h"

extern "C" {
#include "core/crc32.h"
#include "core/params.h"
}

namespace {

[[maybe_unused]] void elf(std::string_view input) {
  deploykit::ElfImage image(input,
                            [](std::string_view) { return reinterpret_cast<void*>(&abort); });
  image.Find("main");
}

[[maybe_unused]] void handshake(std::string_view input) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) abort();
  send(ends[0], input.data(), input.size(), MSG_DONTWAIT);
  shutdown(ends[0], SHUT_WR);
  bool accepted = deploykit::AcceptGreeting(ends[1], ends[1], "key", 1).has_value();
  if (accepted && input.substr(8, 10) != "client:key") abort();
  close(ends[0]);
  close(ends[1]);
}

// The input is both the block and its index. The last byte of every tensor is then read.
[[maybe_unused]] void weights(std::string_view input) {
  deploykit::WeightBlock block("", 0, "00", input.size(),
                               update_crc32(0, input.data(), input.size()));
  block.Append(input.substr(0, input.size() / 2));
  block.Append(input.substr(input.size() / 2));
  if (std::memcmp(block.data(), input.data(), input.size()) != 0) abort();
  for (const auto& entry : deploykit::ParseWeightIndex(input, input.size())) {
    uint64_t bytes = entry.bits / 8;
    for (int64_t size : entry.shape) bytes *= size;
    if (bytes > 0) static_cast<const volatile char*>(input.data())[entry.offset + bytes - 1];
  }
}

[[maybe_unused]] void manifest(std::string_view input) {
  const std::string canonical = deploykit::Json::Parse(input).Canonical();
  if (canonical.empty()) abort();
}

// Each block is exactly as large as the reader asks for.
[[maybe_unused]] void params(std::string_view input) {
  static std::string_view unread;
  static std::vector<std::vector<char>> blocks;
  unread = input;
  blocks.clear();
  const auto read = [](ParamsSource*, void* into, size_t size) {
    std::memcpy(into, unread.data(), size);
    unread.remove_prefix(size);
    return true;
  };
  const auto allocate = [](ParamsSource*, size_t size) -> void* {
    return blocks.emplace_back(size).data();
  };
  ParamsSource source = {read, allocate, input.size(), nullptr};
  read_params(&source);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    PARSER({data, size});
  } catch (const std::runtime_error&) {
  }
  return 0;
}
