// Raw facts about the device, for the host to interpret.
#pragma once

#include <string>

namespace deploykit {

// Empty if the name is unknown or the device does not say.
std::string Fact(const std::string& name);

}  // namespace deploykit
