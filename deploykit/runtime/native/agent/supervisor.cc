#include "supervisor.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "session.h"
#include "wire.h"

namespace deploykit {
namespace {

[[noreturn]] void BecomeSession(int input, int output, pid_t supervisor) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor) _exit(1);
  // A core file of a model's size would fill a small device.
  rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  _exit(RunSession(input, output));
}

// True if the session ended by itself, false if nobody is left to use it.
bool AwaitEnd(int session_alive, int input, int lifeline) {
  pollfd watches[] = {{session_alive, POLLIN, 0}, {input, POLLRDHUP, 0}, {lifeline, POLLIN, 0}};
  while (poll(watches, 3, -1) < 0 && errno == EINTR) {
  }
  return watches[0].revents != 0;
}

}  // namespace

bool SuperviseSession(int input, int output, const std::string& key, int lifeline) {
  if (!AcceptGreeting(input, output, key)) return false;
  // The child holds the writing end for life, which lets poll wait for its exit.
  int alive[2] = {-1, -1};
  pid_t supervisor = getpid();
  pid_t session = pipe(alive) == 0 ? fork() : -1;
  if (session == 0) BecomeSession(input, output, supervisor);
  if (session < 0) {
    SendException(output, std::string("cannot start a session: ") + std::strerror(errno));
  }
  close(alive[1]);
  bool ended = session > 0 && AwaitEnd(alive[0], input, lifeline);
  close(alive[0]);
  if (session < 0) return false;
  if (!ended) kill(session, SIGKILL);
  int status = 0;
  while (waitpid(session, &status, 0) < 0 && errno == EINTR) {
  }
  if (ended && WIFSIGNALED(status)) {
    SendException(output, "SessionCrash: signal " + std::to_string(WTERMSIG(status)) + " (" +
                              strsignal(WTERMSIG(status)) + ")");
  }
  return !ended || status == 0;
}

}  // namespace deploykit
