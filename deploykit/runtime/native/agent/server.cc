#include "server.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "registration.h"
#include "supervisor.h"
#include "wire.h"

namespace deploykit {
namespace {

constexpr int kFailure = 3;
constexpr int kOn = 1;

// Returns the listening socket, and sets `port` to the one that it got.
int Listen(const std::string& host, int* port) {
  sockaddr_in address = {};
  address.sin_family = AF_INET;
  address.sin_port = htons(*port);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &kOn, sizeof(kOn));
  errno = EADDRNOTAVAIL;
  if (inet_pton(AF_INET, host.c_str(), &address.sin_addr) != 1 ||
      bind(listener, generic, size) != 0 || listen(listener, 16) != 0 ||
      getsockname(listener, generic, &size) != 0) {
    std::perror(("cannot listen on " + host + ":" + std::to_string(*port)).c_str());
    return kNoDescriptor;
  }
  if (ntohl(address.sin_addr.s_addr) >> 24 != 127) {
    std::fputs("warning: anyone who can reach this port can run any code on this device\n", stderr);
  }
  *port = ntohs(address.sin_port);
  return listener;
}

}  // namespace

int ServeStdio(const Options& options) {
  // Anything that is printed must not land in the protocol stream.
  int output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  auto greeting = AcceptGreeting(STDIN_FILENO, output, options.key, options.timeout);
  bool served = greeting && SuperviseSession(STDIN_FILENO, output, *greeting, options, [] {});
  return served ? EXIT_SUCCESS : kFailure;
}

int ServePort(const Options& options) {
  int port = options.port;
  int listener = Listen(options.listen, &port);
  if (listener < 0) return kFailure;
  std::printf("listening on %s:%d\n", options.listen.c_str(), port);
  std::fflush(stdout);
  Registration registration(options, port);
  while (true) {
    registration.KeepOffered();
    pollfd watches[] = {{listener, POLLIN, 0}, {options.lifeline, POLLIN, 0}};
    if (poll(watches, 2, 1000) <= 0) continue;
    if (watches[1].revents != 0) return EXIT_SUCCESS;
    int client = accept(listener, nullptr, nullptr);
    if (client < 0) continue;
    setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &kOn, sizeof(kOn));
    const std::string key = registration.key() + options.client_secret;
    if (auto greeting = AcceptGreeting(client, client, key, kPeerSeconds)) {
      registration.MarkTaken();
      SuperviseSession(client, client, *greeting, options, [&] { registration.KeepListed(); });
    }
    close(client);
  }
}

}  // namespace deploykit
