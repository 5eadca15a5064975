#include "wire.h"

#include <poll.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>

namespace deploykit {
namespace {

using Clock = std::chrono::steady_clock;

constexpr uint32_t kMagic = 0xff271;
constexpr uint32_t kKeyMismatch = kMagic + 2;
constexpr uint32_t kExceptionPacket = 5;
constexpr uint32_t kStringArgument = 8;
constexpr uint32_t kMaxKeyBytes = 4096;
constexpr std::chrono::seconds kPeerDeadline{5};

std::string LittleEndian(uint64_t value, int size) {
  std::string bytes;
  for (int i = 0; i < size; ++i) bytes += static_cast<char>(value >> 8 * i);
  return bytes;
}

bool Ready(int descriptor, short event, Clock::time_point deadline) {
  auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  pollfd watch = {descriptor, event, 0};
  return left > 0 && poll(&watch, 1, static_cast<int>(left)) > 0;
}

bool ReadAll(int input, char* data, size_t size, Clock::time_point deadline) {
  for (ssize_t count; size > 0; data += count, size -= count) {
    if (!Ready(input, POLLIN, deadline) || (count = read(input, data, size)) <= 0) return false;
  }
  return true;
}

bool ReadWord(int input, uint32_t* word, Clock::time_point deadline) {
  unsigned char bytes[4];
  if (!ReadAll(input, reinterpret_cast<char*>(bytes), sizeof(bytes), deadline)) return false;
  *word = bytes[0] | bytes[1] << 8 | bytes[2] << 16 | static_cast<uint32_t>(bytes[3]) << 24;
  return true;
}

bool WriteAll(int output, const std::string& bytes) {
  Clock::time_point deadline = Clock::now() + kPeerDeadline;
  for (size_t done = 0; done < bytes.size();) {
    if (!Ready(output, POLLOUT, deadline)) return false;
    ssize_t count = write(output, bytes.data() + done, bytes.size() - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

bool AcceptGreeting(int input, int output, const std::string& key) {
  Clock::time_point deadline = Clock::now() + kPeerDeadline;
  uint32_t magic, size;
  if (!ReadWord(input, &magic, deadline) || magic != kMagic) return false;
  if (!ReadWord(input, &size, deadline) || size > kMaxKeyBytes) return false;
  std::string greeting(size, '\0');
  if (!ReadAll(input, greeting.data(), size, deadline)) return false;
  // Options follow the key, after a space.
  if (greeting.substr(0, greeting.find(' ')) != "client:" + key) {
    WriteAll(output, LittleEndian(kKeyMismatch, 4));
    return false;
  }
  std::string name = "server:" + key;
  return WriteAll(output, LittleEndian(kMagic, 4) + LittleEndian(name.size(), 4) + name);
}

void SendException(int output, const std::string& message) {
  std::string packet = LittleEndian(kExceptionPacket, 4) + LittleEndian(1, 4) +
                       LittleEndian(kStringArgument, 4) + LittleEndian(message.size(), 8) + message;
  WriteAll(output, LittleEndian(packet.size(), 8) + packet);
}

}  // namespace deploykit
