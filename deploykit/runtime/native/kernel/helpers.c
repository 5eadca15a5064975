// All that is linked into every model, as one object.
#include "half.c"
#include "memory.c"
