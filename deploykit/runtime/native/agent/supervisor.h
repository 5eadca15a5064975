// Runs each session in a child process, so that a crashing kernel takes only its session with it.
#pragma once

#include <functional>

#include "options.h"
#include "wire.h"

namespace deploykit {

// Serves one client, calling `tick` about once a second. The session is killed when the client
// leaves or the lifeline closes. A crash is reported to the client. Returns whether all went well.
bool SuperviseSession(int input, int output, Greeting greeting, const Options& options,
                      const std::function<void()>& tick);

}  // namespace deploykit
