// Raw facts about the device, for the host to interpret, and its meters.
#pragma once

#include "core/system.h"

// Appends nothing if the name is unknown, or the device does not say.
void read_fact(const char* name, Buffer* fact);

int64_t nanoseconds(void);
// How many QEMU has run. -1 without its counter.
int64_t instructions(void);
// Tells QEMU's model of the core that a task of a parallel step begins, or that the last has ended.
void announce_task(bool is_another);
