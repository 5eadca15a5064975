#include "core/files.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/sha256.h"
#include "core/system.h"

static void reply_outcome(bool succeeded, const char* path) {
  if (succeeded) {
    reply_number(0);
  } else {
    reply_error(path, strerror(errno));
  }
}

static void reply_and_release(Buffer* content) {
  reply_bytes(content->bytes, content->size);
  release(content);
}

// Keeps errno, which says why `succeeded` is false.
static bool closed(int file, bool succeeded) {
  const int cause = errno;
  if (file >= 0) close(file);
  errno = cause;
  return succeeded;
}

// The lock lasts until this process ends, however it does.
static void try_lock(const Value* given, int count) {
  (void)count;
  const int file = open(given[0].bytes, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
  if (file >= 0 && flock(file, LOCK_EX | LOCK_NB) == 0) {
    reply_number(1);
  } else {
    reply_outcome(closed(file, errno == EWOULDBLOCK), given[0].bytes);
  }
}

static void append_to_file(const Value* given, int count) {
  (void)count;
  const int file = open(given[0].bytes, O_WRONLY | O_CREAT | O_APPEND, (mode_t)given[1].number);
  const bool written = file >= 0 && write_all(file, given[2].bytes, given[2].size);
  reply_outcome(closed(file, written), given[0].bytes);
}

// Each name ends with a slash. By the system call, since opendir would bring in malloc.
static Buffer names_in(const char* path) {
  struct Entry {
    uint64_t inode, offset;
    uint16_t length;
    char type, name[1];
  };
  uint64_t entries[256];
  Buffer names = {0};
  const int folder = open(path, O_RDONLY | O_DIRECTORY);
  for (long size; (size = syscall(SYS_getdents64, folder, entries, sizeof(entries))) > 0;) {
    for (const char* next = (const char*)entries; next < (const char*)entries + size;) {
      const char* const name = next + offsetof(struct Entry, name);
      next += ((const struct Entry*)(const void*)next)->length;
      if (!strcmp(name, ".") || !strcmp(name, "..")) continue;
      extend(&names, name, strlen(name));
      extend(&names, "/", 1);
    }
  }
  closed(folder, true);
  return names;
}

static void list(const Value* given, int count) {
  (void)count;
  Buffer names = names_in(given[0].bytes);
  reply_and_release(&names);
}

// If it fails, `path` is left as that of the file at fault.
static bool removed_tree(Text* path) {
  struct stat status;
  if (lstat(path->characters, &status) != 0) return true;
  if (!S_ISDIR(status.st_mode)) return unlink(path->characters) == 0;
  Buffer names = names_in(path->characters);
  const size_t length = path->size;
  bool succeeded = true;
  for (size_t start = 0, end = 0; succeeded && end < names.size; ++end) {
    if (names.bytes[end] != '/') continue;
    path->size = length;
    add_text(path, "/");
    add_bytes(path, (const char*)names.bytes + start, end - start);
    succeeded = removed_tree(path);
    start = end + 1;
  }
  release(&names);
  if (!succeeded) return false;
  path->characters[path->size = length] = '\0';
  return rmdir(path->characters) == 0;
}

static void remove_tree(const Value* given, int count) {
  (void)count;
  Text path = {0};
  add_text(&path, given[0].bytes);
  reply_outcome(removed_tree(&path), path.characters);
}

// Empty if it is no link.
static void link_target(const Value* given, int count) {
  (void)count;
  char target[4096];
  const ssize_t size = readlink(given[0].bytes, target, sizeof(target));
  reply_bytes(target, size < 0 ? 0 : size);
}

static bool read_hash(int file, Buffer* digits) {
  Sha256 hash = start_sha256();
  char piece[4096];
  ssize_t size;
  while ((size = read_fully(file, piece, sizeof(piece))) > 0) update_sha256(&hash, piece, size);
  finish_sha256(&hash, piece);
  return closed(file, size == 0 && extend(digits, piece, kSha256Digits));
}

// Its content or its hash. Empty if it cannot be read.
static void read_file(const Value* given, int count) {
  (void)count;
  // Opening a pipe would otherwise wait for a writer.
  const int file = open(given[0].bytes, O_RDONLY | O_NONBLOCK);
  Buffer content = {0};
  const bool was_read = given[1].number ? read_hash(file, &content) : read_to_end(file, &content);
  if (!was_read) content.size = 0;
  reply_and_release(&content);
}

static void make_folder(const Value* given, int count) {
  (void)count;
  const char* const path = given[0].bytes;
  reply_outcome(access(path, F_OK) == 0 || mkdir(path, 0755) == 0 || errno == EEXIST, path);
}

static void try_hard_link(const Value* given, int count) {
  (void)count;
  reply_number(link(given[0].bytes, given[1].bytes) == 0);
}

static void make_symbolic_link(const Value* given, int count) {
  (void)count;
  reply_outcome(symlink(given[0].bytes, given[1].bytes) == 0, given[1].bytes);
}

static void rename_file(const Value* given, int count) {
  (void)count;
  reply_outcome(rename(given[0].bytes, given[1].bytes) == 0, given[1].bytes);
}

static void sync_file(const Value* given, int count) {
  (void)count;
  const int file = open(given[0].bytes, O_RDONLY);
  // Some file systems cannot sync a folder.
  const bool synced = file >= 0 && (fsync(file) == 0 || errno == EINVAL);
  reply_outcome(closed(file, synced), given[0].bytes);
}

// Runs a program. Gives its wait status on a line, and then what it printed.
static void execute(const Value* given, int count) {
  char* words[kMostArguments + 1] = {0};
  int ends[2], status = 0;
  for (int i = 0; i < count; ++i) words[i] = given[i].bytes;
  const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
  if (child < 0) {
    reply_outcome(false, "a new process");
    return;
  }
  Text text = {0};
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    // What the program starts may outlive the session, and must not hold its link open.
    setsid();
    signal(SIGPIPE, SIG_DFL);
    for (int file = STDERR_FILENO + 1; file < 256; ++file) close(file);
    execvp(given[0].bytes, words);
    add_text(&text, given[0].bytes);
    add_text(&text, ": ");
    add_text(&text, strerror(errno));
    write_all(STDERR_FILENO, text.characters, text.size);
    _exit(127);
  }
  close(ends[1]);
  Buffer printed = {0}, answer = {0};
  read_to_end(ends[0], &printed);
  if (waitpid(child, &status, 0) < 0) {
    reply_outcome(false, given[0].bytes);
  } else {
    add_number(&text, status);
    add_text(&text, "\n");
    extend(&answer, text.characters, text.size);
    extend(&answer, printed.bytes, printed.size);
    reply_and_release(&answer);
  }
  release(&printed);
}

const Function kFileFunctions[] = {{"deploykit.files.try_lock", try_lock},
                                   {"deploykit.files.append", append_to_file},
                                   {"deploykit.files.list", list},
                                   {"deploykit.files.remove", remove_tree},
                                   {"deploykit.files.link_target", link_target},
                                   {"deploykit.files.read", read_file},
                                   {"deploykit.files.make_folder", make_folder},
                                   {"deploykit.files.link", try_hard_link},
                                   {"deploykit.files.symlink", make_symbolic_link},
                                   {"deploykit.files.rename", rename_file},
                                   {"deploykit.files.sync", sync_file},
                                   {"deploykit.files.execute", execute},
                                   {NULL, NULL}};
