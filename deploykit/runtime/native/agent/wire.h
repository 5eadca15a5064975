// The parts of TVM's RPC protocol that are spoken outside a session. Every wait has a deadline.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace deploykit {

using Clock = std::chrono::steady_clock;

constexpr int kPeerSeconds = 5;

struct Greeting {
  unsigned session_seconds = 0;  // The client's own limit on the session's length; 0 for none.
};

// Reads a client's greeting and answers it. Nothing for a stranger, a wrong key or a silent peer.
std::optional<Greeting> AcceptGreeting(int input, int output, const std::string& key,
                                       unsigned seconds);

// Fails the call that the client is waiting on.
void SendException(int output, const std::string& message);

Clock::time_point Deadline(unsigned seconds);
std::string LittleEndian(uint64_t value, int size);
bool ReadAll(int input, char* data, size_t size, Clock::time_point deadline);
bool ReadWord(int input, uint32_t* word, Clock::time_point deadline);
bool WriteAll(int output, const std::string& bytes);

}  // namespace deploykit
