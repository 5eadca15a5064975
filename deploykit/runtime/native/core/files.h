// The file operations from which `deploy` is built. A bare board has no flock, and its mv and ln
// cannot replace a link in one step.
#pragma once

#include "core/calls.h"

// It ends with an entry that has no name.
extern const Function kFileFunctions[];
