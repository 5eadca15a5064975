// String tests that the thread pool and the RPC endpoint call.
#pragma once

#include <string>

namespace tvm::support {

inline bool IsNumber(const std::string& text) {
  return !text.empty() && text.find_first_not_of("0123456789") == std::string::npos;
}

inline bool StartsWith(const std::string& text, const char* prefix) {
  return text.rfind(prefix, 0) == 0;
}

}  // namespace tvm::support
