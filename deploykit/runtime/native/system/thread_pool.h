// The threads that run parallel kernels, in place of TVM's pool. That one spins long after a run,
// hangs in a forked child, takes its settings from the environment, and cannot be stopped.
#pragma once

namespace deploykit {

constexpr int kMaxThreads = 1024;

// How many threads share a kernel, the caller included. By default it is TVM_NUM_THREADS, or else
// the number of fast cores that this process may use.
int ThreadCount();
// 0 goes back to the default.
void SetThreadCount(int count);

// From now on the calling thread runs each kernel's tasks one after another, and announces each of
// them and their end. That is for QEMU's meters, which follow one thread. Null goes back to
// workers.
void RunTasksInTurn(void (*announce)(bool is_another));

// Ends the workers that no kernel is using. A later kernel starts new ones.
void StopWorkers();

// While one exists, another kernel is about to follow, so workers spin for it before they sleep.
class RunInProgress {
 public:
  RunInProgress();
  RunInProgress(const RunInProgress&) = delete;
  ~RunInProgress();
};

}  // namespace deploykit
