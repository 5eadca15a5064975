// The parts of TVM's RPC protocol that are spoken outside a session.
#pragma once

#include <string>

namespace deploykit {

// Reads a client's greeting and answers it. False for a stranger, a wrong key or a silent peer.
bool AcceptGreeting(int input, int output, const std::string& key);

// Fails the call that the client is waiting on.
void SendException(int output, const std::string& message);

}  // namespace deploykit
