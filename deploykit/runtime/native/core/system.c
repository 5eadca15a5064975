#include "core/system.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void add_bytes(Text* text, const char* bytes, size_t size) {
  const size_t room = sizeof(text->characters) - 1 - text->size;
  if (size > room) size = room;
  memcpy(text->characters + text->size, bytes, size);
  text->size += size;
  text->characters[text->size] = '\0';
}

void add_text(Text* text, const char* words) { add_bytes(text, words, strlen(words)); }

void add_number(Text* text, uint32_t number) {
  if (number >= 10) add_number(text, number / 10);
  add_bytes(text, &"0123456789"[number % 10], 1);
}

void add_hexadecimal(Text* text, uint32_t number) {
  for (int shift = 28; shift >= 0; shift -= 4) {
    add_bytes(text, &"0123456789abcdef"[number >> shift & 15], 1);
  }
}

void* take_pages(size_t size) {
  void* pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

bool extend(Buffer* buffer, const void* bytes, size_t size) {
  if (size == 0) return true;
  if (size > buffer->capacity - buffer->size) {
    const size_t capacity = 2 * buffer->capacity + size + 4096;
    const Buffer larger = {take_pages(capacity), buffer->size, capacity};
    if (!larger.bytes) return false;
    if (buffer->size) memcpy(larger.bytes, buffer->bytes, buffer->size);
    release(buffer);
    *buffer = larger;
  }
  memcpy(buffer->bytes + buffer->size, bytes, size);
  buffer->size += size;
  return true;
}

void release(Buffer* buffer) {
  if (buffer->bytes) munmap(buffer->bytes, buffer->capacity);
  *buffer = (Buffer){0};
}

ssize_t read_fully(int file, void* bytes, size_t size) {
  size_t done = 0;
  while (done < size) {
    const ssize_t count = read(file, (char*)bytes + done, size - done);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return -1;
    if (count == 0) break;
    done += count;
  }
  return done;
}

bool write_all(int file, const void* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = write(file, (const char*)bytes + done, size - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

bool read_to_end(int file, Buffer* buffer) {
  char piece[4096];
  ssize_t size;
  if (file < 0) return false;
  do {
    size = read_fully(file, piece, sizeof(piece));
  } while (size > 0 && extend(buffer, piece, size));
  close(file);
  return size == 0;
}

uint64_t load_little_endian(const unsigned char* bytes, int width) {
  uint64_t number = 0;
  while (width--) number = number << 8 | bytes[width];
  return number;
}

void store_little_endian(unsigned char* bytes, uint64_t number, int width) {
  for (int i = 0; i < width; ++i, number >>= 8) bytes[i] = number;
}

static bool write_setting(const char* path, const char* value) {
  const int file = open(path, O_WRONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool written = write_all(file, value, strlen(value));
  close(file);
  return written;
}

void volunteer_for_oom_killer(void) {
  // Linux before 2.6.36 has only the second.
  if (!write_setting("/proc/self/oom_score_adj", "1000")) write_setting("/proc/self/oom_adj", "15");
}
