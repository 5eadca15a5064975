// Asks an old kernel for what the agent, the runners and `deploy` need, through the same libc.
// musl first tries calls that such a kernel lacks (statx, prlimit64, those with a 64-bit time),
// and falls back only on ENOSYS. A vendor may also have configured futexes or locks away.
// It is compiled as one unit with main.c, after it.
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>

static const char* own_path;
static _Thread_local volatile int own_number = 1;

static void try_clock(void) {
  struct timespec before, after;
  require(clock_gettime(CLOCK_MONOTONIC, &before) == 0 && poll(NULL, 0, 20) == 0);
  require(clock_gettime(CLOCK_MONOTONIC, &after) == 0);
  require(after.tv_sec > before.tv_sec || after.tv_nsec > before.tv_nsec);
}

static void try_futex(void) {
  int word = 1;
  require(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, NULL) == -1 && errno == EAGAIN);
  require(syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, 1, NULL) == 0);
}

static void* change_own_number(void* counter) {
  __atomic_fetch_add((int*)counter, own_number, __ATOMIC_SEQ_CST);
  own_number = 3;
  return NULL;
}

static void try_threads(void) {
  pthread_t thread;
  int counter = 0;
  own_number = 2;
  require(pthread_create(&thread, NULL, change_own_number, &counter) == 0);
  require(pthread_join(thread, NULL) == 0 && counter == 1 && own_number == 2);
}

static void try_children(void) {
  int ends[2], status;
  require(pipe2(ends, O_CLOEXEC) == 0);
  const pid_t child = fork();
  if (child == 0) {
    const struct rlimit no_core = {0, 0};
    _exit(prctl(PR_SET_PDEATHSIG, SIGTERM) || setrlimit(RLIMIT_CORE, &no_core));
  }
  close(ends[1]);
  struct pollfd watch = {ends[0], POLLIN, 0};
  require(child > 0 && poll(&watch, 1, -1) == 1);
  require(waitpid(child, &status, 0) == child && status == 0);
}

static void try_code_pages(void) {
  char* const page = take_pages(1);
  require(page != NULL);
  page[0] = 1;
#if defined(__arm__) || defined(__mips__)
  // There it is a system call.
  __builtin___clear_cache(page, page + 1);
#endif
  require(mprotect(page, 1, PROT_READ | PROT_EXEC) == 0);
}

static void try_files(void) {
  struct stat status;
  struct statvfs disk;
  const int file = open(own_path, O_RDONLY | O_CLOEXEC);
  require(file >= 0 && stat(own_path, &status) == 0 && S_ISREG(status.st_mode));
  require(status.st_size == lseek(file, 0, SEEK_END) && futimens(file, NULL) == 0);
  require(statvfs(own_path, &disk) == 0 && realpath(own_path, NULL) != NULL);
  const char* const content = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  require(content != MAP_FAILED && !memcmp(content, "\177ELF", 4));
}

static void try_locks(void) { require(flock(open(own_path, O_RDONLY), LOCK_SH | LOCK_NB) == 0); }

void try_kernel(const char* program) {
  static const Trial kNeeds[] = {
      {"a monotonic clock", try_clock},
      {"futexes", try_futex},
      {"threads with storage of their own", try_threads},
      {"pipes, child processes and their limits", try_children},
      {"executable memory", try_code_pages},
      {"the status, times and mapping of a file", try_files},
      {"file locks", try_locks},
      {0, 0},
  };
  own_path = program;
  // A wait that is never woken counts as a failure.
  alarm(20);
  run_trials(kNeeds, "kernel");
  alarm(0);
}
