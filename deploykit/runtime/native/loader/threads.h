// How many threads TVM's pool starts. It reads the count at the first parallel kernel.
#pragma once

#include <sched.h>

#include <cstdlib>
#include <string>

namespace deploykit {

inline void SetThreadCount(int count, bool overwrite) {
  setenv("TVM_NUM_THREADS", std::to_string(count).c_str(), overwrite);
}

// Left alone, TVM takes half of an x86 machine's cores, and pins every process to the same ones.
inline void ChooseThreadDefaults() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    SetThreadCount(CPU_COUNT(&allowed), false);
  }
  setenv("TVM_BIND_THREADS", "0", false);
}

}  // namespace deploykit
