// Runs each session in a child process, so that a crashing kernel takes only its session with it.
#pragma once

#include <string>

namespace deploykit {

constexpr int kNoLifeline = -1;

// Serves one client. The session is killed when the client leaves or `lifeline` closes. A crash is
// reported to the client. Returns whether the client was accepted and its session did not fail.
bool SuperviseSession(int input, int output, const std::string& key, int lifeline);

}  // namespace deploykit
