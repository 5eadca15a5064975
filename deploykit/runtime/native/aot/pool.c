#include "aot/pool.h"

#include <pthread.h>

#include "aot/machine.h"
#include "core/machine.h"

// Checks before a thread sleeps. The stages of one run follow each other sooner than it would wake.
enum { kSpins = 20000, kStackBytes = 512 * 1024 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static int worker_count;
static struct {
  Task* task;
  void* closure;
  int count;
} job;
// Of jobs. Both change under the lock, and are read without it only to tell when to take it.
static volatile unsigned started, finished;
static int busy_workers;

static void await_change(const volatile unsigned* counter, unsigned old) {
  for (int spin = 0; spin < kSpins && *counter == old; ++spin) {
  }
  pthread_mutex_lock(&lock);
  while (*counter == old) pthread_cond_wait(&changed, &lock);
  pthread_mutex_unlock(&lock);
}

static void* work(void* argument) {
  const int index = (intptr_t)argument;
  for (unsigned done = 0;; ++done) {
    await_change(&started, done);
    if (index < job.count) job.task(job.closure, index);
    pthread_mutex_lock(&lock);
    if (--busy_workers == 0) {
      finished = finished + 1;
      pthread_cond_broadcast(&changed);
    }
    pthread_mutex_unlock(&lock);
  }
  return NULL;
}

// QEMU's meters follow one thread, so under them the caller runs the tasks one after another.
static bool runs_in_turn(void) { return meter == instructions; }

static void run_in_turn(Task* task, void* closure, int count) {
  for (int index = 0; index < count; ++index) {
    announce_task(true);
    task(closure, index);
  }
  announce_task(false);
}

int start_threads(int count) {
  if (runs_in_turn()) return count;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  for (pthread_t thread; worker_count + 1 < count; ++worker_count) {
    if (pthread_create(&thread, &attributes, work, (void*)(intptr_t)(worker_count + 1))) break;
  }
  return worker_count + 1;
}

void share_among_threads(void* pool, Task* task, void* closure, int count) {
  (void)pool;
  if (runs_in_turn()) {
    run_in_turn(task, closure, count);
    return;
  }
  pthread_mutex_lock(&lock);
  const unsigned before = finished;
  job.task = task;
  job.closure = closure;
  job.count = count;
  busy_workers = worker_count;
  started = started + 1;
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  task(closure, 0);
  await_change(&finished, before);
}
