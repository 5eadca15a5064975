#include "core/machine.h"

#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

// The linker puts this at the executable's own ELF header.
extern const char __ehdr_start[];

static const char* const kFactFiles[][2] = {
    {"cpuinfo", "/proc/cpuinfo"},
    {"meminfo", "/proc/meminfo"},
    {"mounts", "/proc/mounts"},
    {"status", "/proc/self/status"},
    {"loadavg", "/proc/loadavg"},
    {"stat", "/proc/stat"},
    {"own_stat", "/proc/self/stat"},
    {"governor", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"},
    {"frequency", "/sys/devices/system/cpu/cpu0/cpufreq/scaling_cur_freq"},
    {"top_frequency", "/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq"},
    {"temperature", "/sys/class/thermal/thermal_zone0/temp"},
    {"throttles", "/sys/devices/system/cpu/cpu0/thermal_throttle/core_throttle_count"},
};

// Appends a line with the file's path below the folder of CPUs, and its text. False without one.
static bool read_cpu_file(int cpu, int cache, const char* name, Buffer* fact) {
  Text path = {0};
  add_text(&path, "/sys/devices/system/cpu/");
  const size_t start = path.size;
  add_text(&path, "cpu");
  add_number(&path, cpu);
  if (cache >= 0) {
    add_text(&path, "/cache/index");
    add_number(&path, cache);
  }
  add_text(&path, name);
  const int file = open(path.characters, O_RDONLY);
  if (file < 0) return false;
  add_text(&path, ":");
  extend(fact, path.characters + start, path.size - start);
  read_to_end(file, fact);
  return extend(fact, "\n", 1);
}

// Those that profile/sysfs.py lists. Opening a processor's own folder tells whether it exists.
static void read_cpu_files(Buffer* fact) {
  for (int cpu = 0; read_cpu_file(cpu, -1, "", fact); ++cpu) {
    read_cpu_file(cpu, -1, "/cpufreq/cpuinfo_max_freq", fact);
    read_cpu_file(cpu, -1, "/topology/thread_siblings_list", fact);
    for (int cache = 0; read_cpu_file(cpu, cache, "/level", fact); ++cache) {
      read_cpu_file(cpu, cache, "/type", fact);
      read_cpu_file(cpu, cache, "/size", fact);
    }
  }
}

static size_t resident_bytes_between(uintptr_t start, uintptr_t end) {
  const size_t page = getauxval(AT_PAGESZ);
  unsigned char flags[1024];
  size_t total = 0;
  while (start < end) {
    const size_t size = end - start < sizeof(flags) * page ? end - start : sizeof(flags) * page;
    if (mincore((void*)start, size, flags) != 0) break;
    for (size_t i = 0; i * page < size; ++i) total += flags[i] & 1 ? page : 0;
    start += size;
  }
  return total;
}

// Under qemu-user the kernel's figures are QEMU's own, but this list of mappings is the program's.
static size_t resident_bytes(void) {
  Buffer maps = {0};
  size_t total = 0;
  read_to_end(open("/proc/self/maps", O_RDONLY), &maps);
  char* line = extend(&maps, "", 1) ? (char*)maps.bytes : NULL;
  for (char* next; line && (next = strchr(line, '\n')); line = next + 1) {
    const uintptr_t start = strtoul(line, &line, 16);
    const uintptr_t end = strtoul(line + 1, &line, 16);
    if (line[1] == 'r') total += resident_bytes_between(start, end);
  }
  release(&maps);
  return total;
}

static void extend_with_size(Buffer* fact, size_t size) {
  if (size >= 10) extend_with_size(fact, size / 10);
  extend(fact, &"0123456789"[size % 10], 1);
}

void read_fact(const char* name, Buffer* fact) {
  const char* const emulator = getenv("DEPLOYKIT_EMULATOR");
  const unsigned long capabilities[] = {AT_HWCAP, getauxval(AT_HWCAP)};
  const size_t header_size = sizeof(void*) == 8 ? sizeof(Elf64_Ehdr) : sizeof(Elf32_Ehdr);
  struct utsname system;
  uname(&system);
  if (!strcmp(name, "machine")) extend(fact, system.machine, strlen(system.machine));
  if (!strcmp(name, "kernel")) extend(fact, system.release, strlen(system.release));
  if (!strcmp(name, "elf_header")) extend(fact, __ehdr_start, header_size);
  if (!strcmp(name, "auxv")) extend(fact, capabilities, sizeof(capabilities));
  if (!strcmp(name, "emulator") && emulator) extend(fact, emulator, strlen(emulator));
  if (!strcmp(name, "resident")) extend_with_size(fact, resident_bytes());
  if (!strcmp(name, "cpu_files")) read_cpu_files(fact);
  for (size_t i = 0; i < COUNT_OF(kFactFiles); ++i) {
    if (!strcmp(name, kFactFiles[i][0])) read_to_end(open(kFactFiles[i][1], O_RDONLY), fact);
  }
}

int64_t nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

// QEMU's counter, in qemu/count.c, answers this system call through the pipe.
int64_t instructions(void) {
  enum { kMarker = 0x7fffd0d0 };
  static int ends[2];
  if (!ends[1] && pipe2(ends, O_NONBLOCK | O_CLOEXEC) != 0) return -1;
  syscall(SYS_close, kMarker, ends[1]);
  char digits[20];
  const ssize_t length = read(ends[0], digits, sizeof(digits));
  int64_t count = length > 0 ? 0 : -1;
  // Always as many rounds, so that what a reading costs does not depend on how large it is.
  for (ssize_t i = 0; length > 0 && i < (ssize_t)sizeof(digits); ++i) {
    const int64_t next = 10 * (uint64_t)count + (digits[i < length ? i : 0] - '0');
    count += (next - count) & -(int64_t)(i < length);
  }
  return count;
}

void announce_task(bool is_another) {
  enum { kMarker = 0x7fffd0d1 };
  syscall(SYS_close, kMarker, (long)is_another);
}
