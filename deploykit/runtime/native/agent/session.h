// One RPC session: TVM's endpoint, and the functions that a client may call on it.
#pragma once

#include "options.h"

namespace deploykit {

// Serves until the client leaves. Returns the exit status for the session's process.
int RunSession(int input, int output, const Options& options);

}  // namespace deploykit
