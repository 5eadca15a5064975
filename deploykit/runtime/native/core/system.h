// Text, memory and files, with neither stdio nor malloc, which keeps the runner of --aot small.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#define COUNT_OF(array) (sizeof(array) / sizeof(*(array)))

// Always ends with a zero byte. What does not fit is left out.
typedef struct {
  size_t size;
  char characters[4608];
} Text;

void add_bytes(Text* text, const char* bytes, size_t size);
void add_text(Text* text, const char* words);
void add_number(Text* text, uint32_t number);
void add_hexadecimal(Text* text, uint32_t number);

// Memory that grows. It starts as all zeros.
typedef struct {
  unsigned char* bytes;
  size_t size, capacity;
} Buffer;

// Zeroed. Null if there is no memory.
void* take_pages(size_t size);
bool extend(Buffer* buffer, const void* bytes, size_t size);
void release(Buffer* buffer);

// Fewer only at the end of the file. -1 after an error.
ssize_t read_fully(int file, void* bytes, size_t size);
bool write_all(int file, const void* bytes, size_t size);
// Appends up to the file's end, and closes it.
bool read_to_end(int file, Buffer* buffer);

uint64_t load_little_endian(const unsigned char* bytes, int width);
void store_little_endian(unsigned char* bytes, uint64_t number, int width);

// Makes this process and its children the kernel's first choice when memory runs out.
void volunteer_for_oom_killer(void);
