// The hash of what the loader takes from a library, as package/bundle/loaded_image.py defines it.
#pragma once

#include <string>

namespace deploykit {

// Empty if the file is no whole library.
std::string HashLoadedImage(std::string file);

}  // namespace deploykit
