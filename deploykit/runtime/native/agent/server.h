// The agent's two ways to meet a client. Each returns the exit status.
#pragma once

#include "options.h"

namespace deploykit {

int ServeStdio(const Options& options);
int ServePort(const Options& options);

}  // namespace deploykit
