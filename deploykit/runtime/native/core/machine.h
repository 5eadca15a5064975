// Raw facts about the device, for the host to interpret, and its meters.
#pragma once

#include "core/system.h"

// Appends nothing if the name is unknown, or the device does not say.
void read_fact(const char* name, Buffer* fact);

int64_t nanoseconds(void);
// How many QEMU has run. -1 without its counter.
int64_t instructions(void);
