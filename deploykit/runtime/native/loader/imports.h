// The functions that the agent lends to the libraries it loads.
#pragma once

#include <string_view>

namespace deploykit {

// The address of the function, or null.
void* ResolveImport(std::string_view name);

}  // namespace deploykit
