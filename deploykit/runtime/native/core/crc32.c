#include "core/crc32.h"

#include <fcntl.h>
#include <unistd.h>

#include "core/system.h"

// Entry [n][b] is the remainder of byte b followed by n zero bytes, for eight bytes at a step.
static uint32_t remainders[8][256];

static void fill_remainders(void) {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t sum = byte;
    for (int zeros = 0; zeros < 8; ++zeros) {
      for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1 ? 0xedb88320 : 0);
      remainders[zeros][byte] = sum;
    }
  }
}

uint32_t update_crc32(uint32_t sum, const void* bytes, size_t size) {
  uint32_t (*const t)[256] = remainders;
  const uint8_t* p = bytes;
  if (!remainders[0][1]) fill_remainders();
  sum = ~sum;
  for (; size >= 8; size -= 8, p += 8) {
    sum = t[7][(sum ^ p[0]) & 255] ^ t[6][(sum >> 8 ^ p[1]) & 255] ^
          t[5][(sum >> 16 ^ p[2]) & 255] ^ t[4][sum >> 24 ^ p[3]] ^ t[3][p[4]] ^ t[2][p[5]] ^
          t[1][p[6]] ^ t[0][p[7]];
  }
  for (; size > 0; --size, ++p) sum = sum >> 8 ^ t[0][(sum ^ *p) & 255];
  return ~sum;
}

int print_checksum(const char* path) {
  unsigned char piece[4096];
  uint32_t sum = 0;
  ssize_t size;
  const int file = open(path, O_RDONLY);
  while ((size = read_fully(file, piece, sizeof(piece))) > 0) sum = update_crc32(sum, piece, size);
  if (size < 0) return 1;
  Text line = {0};
  add_hexadecimal(&line, sum);
  add_text(&line, "\n");
  return !write_all(STDOUT_FILENO, line.characters, line.size);
}
