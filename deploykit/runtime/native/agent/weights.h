// The RPC functions that bring weights to the device in bulk, or find them there.
#pragma once

#include "options.h"

namespace deploykit {

void RegisterWeightFunctions(const Options& options);

}  // namespace deploykit
