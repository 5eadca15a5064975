// Serves the part of TVM's RPC protocol that calls functions by name, on standard input and output.
#pragma once

#include "core/calls.h"

// Each list ends with an entry that has no name.
extern const Function* const kFunctions[];

// Makes the process one that a session can rely on: it reports a crash, and ends after a silence.
void start_serving(void);
// Exits once the client has left.
void serve_request(void);
void set_longest_silence(unsigned seconds);

void reply_text(const char* text);
