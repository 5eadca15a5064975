// For a shared library that names no libc. glibc has pthread_atfork only in a static archive.
#include <errno.h>
#include <stddef.h>

typedef void Handler(void);
typedef int AtFork(Handler*, Handler*, Handler*);

int __register_atfork(Handler*, Handler*, Handler*, void* library) __attribute__((weak));
// Before 2.34, glibc has it in libdl.
void* dlsym(void* library, const char* name) __attribute__((weak));

int pthread_atfork(Handler* before, Handler* in_parent, Handler* in_child) {
  // The library is never unloaded, so its handlers need no owner.
  if (__register_atfork) return __register_atfork(before, in_parent, in_child, NULL);
  // This one is hidden, so the one that is found is musl's.
  AtFork* const of_libc = dlsym ? (AtFork*)dlsym(NULL, "pthread_atfork") : NULL;
  return of_libc ? of_libc(before, in_parent, in_child) : ENOSYS;
}
