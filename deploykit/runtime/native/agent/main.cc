// The agent's command line, and its two ways to meet a client.
#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "supervisor.h"

namespace {

constexpr char kUsage[] =
    "usage: deploykit-agent (--stdio | --port N) [--key KEY] [--exit-with-stdin]\n"
    "  --stdio            serve one TVM RPC session on standard input and output\n"
    "  --port N           serve sessions in turn on 127.0.0.1:N; 0 takes a free port\n"
    "  --key KEY          accept only clients that give this key\n"
    "  --exit-with-stdin  with --port: exit when standard input closes\n";
constexpr int kUsageError = 2;
constexpr int kFailure = 3;

int ServeStdio(const std::string& key) {
  // Anything that a kernel prints must not land in the protocol stream.
  int output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  bool served = deploykit::SuperviseSession(STDIN_FILENO, output, key, deploykit::kNoLifeline);
  return served ? EXIT_SUCCESS : kFailure;
}

int ServePort(int port, const std::string& key, int lifeline) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(port);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  int on = 1;
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (bind(listener, generic, size) != 0 || listen(listener, 16) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    std::perror(("cannot listen on 127.0.0.1:" + std::to_string(port)).c_str());
    return kFailure;
  }
  std::printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
  std::fflush(stdout);
  while (true) {
    pollfd watches[] = {{listener, POLLIN, 0}, {lifeline, POLLIN, 0}};
    if (poll(watches, 2, -1) <= 0) continue;
    if (watches[1].revents != 0) return EXIT_SUCCESS;
    int client = accept(listener, nullptr, nullptr);
    if (client < 0) continue;
    setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    deploykit::SuperviseSession(client, client, key, lifeline);
    close(client);
  }
}

// The port, or -1 if `text` is not one.
int ParsePort(const char* text) {
  char* end;
  long port = std::strtol(text, &end, 10);
  return end != text && *end == '\0' && port >= 0 && port <= 65535 ? static_cast<int>(port) : -1;
}

}  // namespace

int main(int count, char** arguments) {
  bool stdio = false;
  bool understood = true;
  int port = -1;
  int lifeline = deploykit::kNoLifeline;
  std::string key;
  for (int i = 1; i < count; ++i) {
    std::string flag = arguments[i];
    if (flag == "--help") {
      std::fputs(kUsage, stdout);
      return EXIT_SUCCESS;
    } else if (flag == "--stdio") {
      stdio = true;
    } else if (flag == "--exit-with-stdin") {
      lifeline = STDIN_FILENO;
    } else if (flag == "--port" && i + 1 < count) {
      port = ParsePort(arguments[++i]);
      understood &= port >= 0;
    } else if (flag == "--key" && i + 1 < count) {
      key = arguments[++i];
    } else {
      understood = false;
    }
  }
  if (!understood || stdio == (port >= 0)) {
    std::fputs(kUsage, stderr);
    return kUsageError;
  }
  signal(SIGPIPE, SIG_IGN);
  return stdio ? ServeStdio(key) : ServePort(port, key, lifeline);
}
