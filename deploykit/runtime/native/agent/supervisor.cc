#include "supervisor.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>

#include "session.h"
#include "weight_cache.h"

namespace deploykit {
namespace {

constexpr size_t kLogBytes = 2000;

enum class End { kByItself, kUnwanted, kOvertime };

[[noreturn]] void BecomeSession(int input, int output, int log, pid_t supervisor,
                                const Options& options) {
  signal(SIGTERM, [](int) {
    RemoveOwnDraft();
    raise(SIGKILL);
  });
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (getppid() != supervisor) _exit(1);
  // A core file of a model's size would fill a small device.
  rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  dup2(log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  _exit(RunSession(input, output, options));
}

// The session holds the other end of `log` for life, which lets poll wait for its exit.
End AwaitEnd(int log, int input, Greeting greeting, const Options& options,
             const std::function<void()>& tick, std::string* printed) {
  Clock::time_point deadline = Deadline(greeting.session_seconds);
  while (!greeting.session_seconds || Clock::now() < deadline) {
    pollfd watches[] = {{log, POLLIN, 0}, {input, POLLRDHUP, 0}, {options.lifeline, POLLIN, 0}};
    if (poll(watches, 3, 1000) <= 0) {
      tick();
    } else if (watches[1].revents || watches[2].revents) {
      return End::kUnwanted;
    } else {
      char text[512];
      ssize_t count = read(log, text, sizeof(text));
      if (count <= 0) return End::kByItself;
      printed->append(text, count);
      if (printed->size() > kLogBytes) printed->erase(0, printed->size() - kLogBytes);
    }
  }
  return End::kOvertime;
}

// Signal numbers differ between architectures, so the client is sent names.
std::string Cause(int status) {
  if (!WIFSIGNALED(status)) return "exit status " + std::to_string(WEXITSTATUS(status));
  const struct {
    int number;
    const char* name;
  } kSignals[] = {{SIGILL, "SIGILL"},   {SIGKILL, "SIGKILL"}, {SIGSEGV, "SIGSEGV"},
                  {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},   {SIGABRT, "SIGABRT"},
                  {SIGALRM, "SIGALRM"}, {SIGTRAP, "SIGTRAP"}};
  for (const auto& known : kSignals) {
    if (known.number == WTERMSIG(status)) return known.name;
  }
  return strsignal(WTERMSIG(status));
}

}  // namespace

bool SuperviseSession(int input, int output, Greeting greeting, const Options& options,
                      const std::function<void()>& tick) {
  int log[2] = {kNoDescriptor, kNoDescriptor};
  pid_t supervisor = getpid();
  pid_t session = pipe(log) == 0 ? fork() : -1;
  if (session == 0) BecomeSession(input, output, log[1], supervisor, options);
  if (session < 0) {
    SendException(output, std::string("cannot start a session: ") + std::strerror(errno));
  }
  close(log[1]);
  std::string printed;
  End end =
      session > 0 ? AwaitEnd(log[0], input, greeting, options, tick, &printed) : End::kUnwanted;
  close(log[0]);
  if (session < 0) return false;
  if (end != End::kByItself) kill(session, SIGKILL);
  int status = 0;
  while (waitpid(session, &status, 0) < 0 && errno == EINTR) {
  }
  RemoveAbandonedDrafts(options.cache_folder);
  if (end == End::kOvertime)
    SendException(output, "RPCSessionTimeoutError: the session's time is up");
  if (end != End::kByItself || status == 0) return true;
  SendException(output, "SessionCrash: " + Cause(status) + "\n" + printed);
  return false;
}

}  // namespace deploykit
