// The agent's command line.
#include <signal.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "options.h"
#include "server.h"
#include "wire.h"

extern "C" {
#include "core/crc32.h"
#include "core/system.h"
}

namespace {

constexpr char kUsage[] =
    "usage: deploykit-agent (--stdio | --port N | --tracker HOST:PORT --key KEY) [OPTION...]\n"
    "  --stdio              serve one TVM RPC session on standard input and output\n"
    "  --port N             serve sessions in turn on port N; 0 takes a free one\n"
    "  --tracker HOST:PORT  also register with this tracker, under --key\n"
    "  --key KEY            accept only clients that give this key\n"
    "  --listen [ADDRESS]   listen there, or on every interface, and not only on 127.0.0.1\n"
    "  --timeout SECONDS    end a session after so long a silence, unless its client sets its own\n"
    "  --cache FOLDER       keep weights there between sessions\n"
    "  --cache-limit MB     at most so much of them (default 512)\n"
    "  --exit-with-stdin    exit when standard input closes\n"
    "  --private            read 32 characters that a client must add to its key, and 32 that the\n"
    "                       tracker may ask for, from standard input\n"
    "  --checksum FILE      print the file's CRC-32 and exit\n";
constexpr int kUsageError = 2;

bool ParseNumber(const std::string& text, long most, long* number) {
  char* end;
  *number = std::strtol(text.c_str(), &end, 10);
  return !text.empty() && *end == '\0' && *number >= 0 && *number <= most;
}

bool ParseOption(const std::string& flag, const std::string& value, deploykit::Options* options) {
  long number;
  size_t colon = value.rfind(':');
  if (flag == "--port" && ParseNumber(value, 65535, &number)) {
    options->port = number;
  } else if (flag == "--timeout" && ParseNumber(value, 1000000000, &number)) {
    options->timeout = number;
  } else if (flag == "--cache-limit" && ParseNumber(value, 1000000000, &number)) {
    options->cache_limit = static_cast<uint64_t>(number) << 20;
  } else if (flag == "--tracker" && colon != std::string::npos) {
    options->tracker_host = value.substr(0, colon);
    options->tracker_port = value.substr(colon + 1);
  } else if (flag == "--key" && value.find_first_of(" \"\\") == std::string::npos) {
    options->key = value;
  } else if (flag == "--listen") {
    options->listen = value;
  } else if (flag == "--cache") {
    options->cache_folder = value;
  } else {
    return false;
  }
  return true;
}

// Not from the command line, which every user of the machine can read.
bool ReadSecret(std::string* secret) {
  secret->resize(32);
  return deploykit::ReadAll(STDIN_FILENO, secret->data(), secret->size(), deploykit::Deadline(60));
}

}  // namespace

int main(int count, char** arguments) {
  deploykit::Options options;
  bool understood = true;
  for (int i = 1; i < count && understood; ++i) {
    std::string flag = arguments[i];
    bool has_value = i + 1 < count;
    if (flag == "--help") {
      std::fputs(kUsage, stdout);
      return EXIT_SUCCESS;
    } else if (flag == "--checksum" && has_value) {
      return print_checksum(arguments[i + 1]);
    } else if (flag == "--stdio") {
      options.stdio = true;
    } else if (flag == "--exit-with-stdin") {
      options.lifeline = STDIN_FILENO;
    } else if (flag == "--private") {
      understood = ReadSecret(&options.client_secret) && ReadSecret(&options.tracker_password);
    } else if (flag == "--listen" && (!has_value || arguments[i + 1][0] == '-')) {
      options.listen = "0.0.0.0";
    } else {
      understood = has_value && ParseOption(flag, arguments[++i], &options);
    }
  }
  bool pooled = !options.tracker_host.empty();
  if (pooled && options.port < 0) options.port = 0;
  if (!understood || options.stdio == (options.port >= 0) || (pooled && options.key.empty())) {
    std::fputs(kUsage, stderr);
    return kUsageError;
  }
  volunteer_for_oom_killer();
  signal(SIGPIPE, SIG_IGN);
  return options.stdio ? deploykit::ServeStdio(options) : deploykit::ServePort(options);
}
