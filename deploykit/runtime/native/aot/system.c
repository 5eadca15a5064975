#include "core/system.c"

#include "core/crc32.c"
