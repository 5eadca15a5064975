// On a 32-bit CPU, musl's time_t and off_t have 64 bits, and glibc's have 32. So the library, which
// is compiled against musl's headers, has these inside it. They call only what both libcs share.
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct Timespec32 {
  long seconds, nanoseconds;
};

// musl's headers give these names other symbols, but it still has the old ones.
int clock_gettime32(clockid_t, struct Timespec32*) __asm__("clock_gettime");
int nanosleep32(const struct Timespec32*, struct Timespec32*) __asm__("nanosleep");
int timedwait32(pthread_cond_t*, pthread_mutex_t*,
                const struct Timespec32*) __asm__("pthread_cond_timedwait");
long time32(long*) __asm__("time");
struct tm* localtime32(const long*) __asm__("localtime");

static struct Timespec32 narrowed(const struct timespec* wide) {
  const long seconds = wide->tv_sec > __LONG_MAX__ ? __LONG_MAX__ : wide->tv_sec;
  return (struct Timespec32){seconds, wide->tv_nsec};
}

static struct timespec widened(struct Timespec32 narrow) {
  return (struct timespec){.tv_sec = narrow.seconds, .tv_nsec = narrow.nanoseconds};
}

int clock_gettime(clockid_t clock, struct timespec* now) {
  struct Timespec32 narrow = {0, 0};
  const int status = clock_gettime32(clock, &narrow);
  *now = widened(narrow);
  return status;
}

int nanosleep(const struct timespec* duration, struct timespec* left) {
  struct Timespec32 narrow = narrowed(duration);
  const int status = nanosleep32(&narrow, &narrow);
  if (status != 0 && left) *left = widened(narrow);
  return status;
}

int pthread_cond_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                           const struct timespec* deadline) {
  const struct Timespec32 narrow = narrowed(deadline);
  return timedwait32(condition, mutex, &narrow);
}

// These two only date TVM's log messages.
time_t time(time_t* copy) {
  const time_t now = time32(NULL);
  if (copy) *copy = now;
  return now;
}

struct tm* localtime(const time_t* when) {
  const long narrow = *when;
  return localtime32(&narrow);
}

off_t lseek(int descriptor, off_t offset, int whence) {
  off_t place;
  return syscall(SYS__llseek, descriptor, (long)(offset >> 32), (long)offset, &place, whence)
             ? -1
             : place;
}

void* mmap(void* start, size_t size, int rights, int flags, int descriptor, off_t offset) {
  return (void*)syscall(SYS_mmap2, start, size, rights, flags, descriptor, (long)(offset / 4096));
}
