// What the agent's command line asked for.
#pragma once

#include <cstdint>
#include <string>

namespace deploykit {

constexpr int kNoDescriptor = -1;

struct Options {
  bool stdio = false;
  int port = -1;
  std::string listen = "127.0.0.1";
  std::string tracker_host, tracker_port;
  std::string key;
  std::string client_secret;  // It follows the key in a greeting, and no tracker learns it.
  std::string tracker_password;
  int lifeline = kNoDescriptor;  // The agent exits when this closes.
  unsigned timeout = 600;
  std::string cache_folder;
  uint64_t cache_limit = uint64_t{512} << 20;
};

}  // namespace deploykit
