#include "wire.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

namespace deploykit {
namespace {

constexpr uint32_t kMagic = 0xff271;
constexpr uint32_t kKeyMismatch = kMagic + 2;
constexpr uint32_t kExceptionPacket = 5;
constexpr uint32_t kStringArgument = 8;
constexpr uint32_t kMaxKeyBytes = 4096;
constexpr char kTimeoutOption[] = " -timeout=";

bool Ready(int descriptor, short event, Clock::time_point deadline) {
  int64_t left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  pollfd watch = {descriptor, event, 0};
  return left > 0 && poll(&watch, 1, std::min<int64_t>(left, INT_MAX)) > 0;
}

// Its time does not tell how much of a secret was guessed.
bool AreEqual(const std::string& given, const std::string& key) {
  if (given.size() != key.size()) return false;
  volatile char differences = 0;
  for (size_t i = 0; i < key.size(); ++i) differences = differences | (given[i] ^ key[i]);
  return differences == 0;
}

}  // namespace

std::optional<Greeting> AcceptGreeting(int input, int output, const std::string& key,
                                       unsigned seconds) {
  Clock::time_point deadline = Deadline(std::max<unsigned>(seconds, kPeerSeconds));
  uint32_t magic, size;
  if (!ReadWord(input, &magic, deadline) || magic != kMagic) return {};
  if (!ReadWord(input, &size, deadline) || size > kMaxKeyBytes) return {};
  std::string text(size, '\0');
  if (!ReadAll(input, text.data(), size, deadline)) return {};
  // Options follow the key, after a space.
  if (!AreEqual(text.substr(0, text.find(' ')), "client:" + key)) {
    WriteAll(output, LittleEndian(kKeyMismatch, 4));
    return {};
  }
  Greeting greeting;
  if (size_t option = text.find(kTimeoutOption); option != std::string::npos) {
    double limit = std::atof(text.c_str() + option + sizeof(kTimeoutOption) - 1);
    greeting.session_seconds = limit > 0 && limit < 1e9 ? static_cast<unsigned>(limit + 0.999) : 0;
  }
  std::string name = "server:" + key;
  if (!WriteAll(output, LittleEndian(kMagic, 4) + LittleEndian(name.size(), 4) + name)) return {};
  return greeting;
}

void SendException(int output, const std::string& message) {
  std::string packet = LittleEndian(kExceptionPacket, 4) + LittleEndian(1, 4) +
                       LittleEndian(kStringArgument, 4) + LittleEndian(message.size(), 8) + message;
  WriteAll(output, LittleEndian(packet.size(), 8) + packet);
}

Clock::time_point Deadline(unsigned seconds) {
  return Clock::now() + std::chrono::seconds(seconds);
}

std::string LittleEndian(uint64_t value, int size) {
  std::string bytes;
  for (int i = 0; i < size; ++i) bytes += static_cast<char>(value >> 8 * i);
  return bytes;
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
  Clock::time_point deadline = Deadline(kPeerSeconds);
  for (size_t done = 0; done < bytes.size();) {
    if (!Ready(output, POLLOUT, deadline)) return false;
    ssize_t count = write(output, bytes.data() + done, bytes.size() - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace deploykit
