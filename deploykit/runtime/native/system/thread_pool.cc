#include "thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <tvm/ffi/c_api.h>
#include <tvm/runtime/c_backend_api.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <new>
#include <utility>
#include <vector>

namespace deploykit {
namespace {

// Waking a thread takes tens of microseconds, which is small beside a gap as long as the first.
// The second is enough for one run to follow another at once.
constexpr int64_t kSpinWithinRunNanoseconds = 2'000'000, kSpinAfterRunNanoseconds = 10'000;
// From linux/futex.h, which some SDKs lack.
constexpr int kFutexWaitPrivate = 128, kFutexWakePrivate = 129;

std::atomic<int> chosen_count, runs_in_progress;
void (*announce_turn)(bool);

int64_t MonotonicNanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return int64_t{now.tv_sec} * 1'000'000'000 + now.tv_nsec;
}

// 0 where the kernel does not tell.
long TopFrequency(int core) {
  char path[80], digits[24] = {};
  std::snprintf(path, sizeof(path), "/sys/devices/system/cpu/cpu%d/cpufreq/cpuinfo_max_freq", core);
  if (std::FILE* file = std::fopen(path, "re")) {
    if (!std::fgets(digits, sizeof(digits), file)) digits[0] = '\0';
    std::fclose(file);
  }
  return std::atol(digits);
}

// A kernel is split evenly, so a little core would hold the big ones up.
int CountFastCores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  std::vector<long> frequencies;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &allowed)) frequencies.push_back(TopFrequency(core));
  }
  const long fast = *std::max_element(frequencies.begin(), frequencies.end()) / 100 * 85;
  return std::count_if(frequencies.begin(), frequencies.end(), [=](long f) { return f >= fast; });
}

struct Barrier {
  std::atomic<int> arrived{0}, generation{0};
};

struct Job {
  FTVMParallelLambda function;
  void* closure;
  TVMParallelGroupEnv group;
};

// A thread with room for one task. Its state is a futex, and says whose turn it is.
class Worker {
 public:
  explicit Worker(int task) : task_(task) {}
  Worker(const Worker&) = delete;

  bool Start() { return pthread_create(&thread_, nullptr, Serve, this) == 0; }

  void Stop() {
    Announce(kStopping);
    pthread_join(thread_, nullptr);
  }

  void Post(Job* job) {
    job_ = job;
    Announce(kPosted);
  }

  // Waits for the task, or runs it here if the thread has not woken yet. Returns its status.
  int Collect() {
    if (Change(kPosted, kIdle)) return RunTask();
    AwaitChange(kRunning, kRunningAndAwaited);
    if (TVMFFIObjectHandle error = std::exchange(error_, nullptr)) {
      TVMFFIErrorSetRaised(error);
      TVMFFIObjectDecRef(error);
    }
    return status_;
  }

 private:
  enum State : int { kIdle, kAsleep, kPosted, kRunning, kRunningAndAwaited, kStopping };

  static void* Serve(void* argument) {
    Worker& self = *static_cast<Worker*>(argument);
    while (self.state_ != kStopping) {
      if (self.Change(kPosted, kRunning)) {
        self.status_ = self.RunTask();
        // TVM keeps an error with the thread that raised it.
        if (self.status_ != 0) TVMFFIErrorMoveFromRaised(&self.error_);
        self.Announce(kIdle);
      }
      self.AwaitChange(kIdle, kAsleep);
    }
    return nullptr;
  }

  int RunTask() { return job_->function(task_, &job_->group, job_->closure); }

  bool Change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void Announce(State state) {
    const State before = state_.exchange(state);
    if (before == kAsleep || before == kRunningAndAwaited) Futex(kFutexWakePrivate, INT_MAX);
  }

  // Spins while the state is `spinning`. If that lasts, it becomes `sleeping`, and this sleeps.
  void AwaitChange(State spinning, State sleeping) {
    if (state_ != spinning) return;
    const int64_t start = MonotonicNanoseconds();
    while (state_ == spinning) {
      const int64_t limit = runs_in_progress ? kSpinWithinRunNanoseconds : kSpinAfterRunNanoseconds;
      if (MonotonicNanoseconds() - start < limit) {
        sched_yield();
      } else if (Change(spinning, sleeping)) {
        while (state_ == sleeping) Futex(kFutexWaitPrivate, sleeping);
        return;
      }
    }
  }

  void Futex(long operation, long value) { syscall(SYS_futex, &state_, operation, value, nullptr); }

  alignas(64) std::atomic<State> state_{kIdle};
  const int task_;
  Job* job_ = nullptr;
  int status_ = 0;
  TVMFFIObjectHandle error_ = nullptr;
  pthread_t thread_{};
};

// The workers that help one calling thread.
class Team {
 public:
  // If the system refuses some of the threads, the others do their share.
  explicit Team(int count) : count_(count) {
    workers_.reserve(count - 1);
    for (int task = 1; task < count; ++task) workers_.push_back(std::make_unique<Worker>(task));
    // The program's signals are for its own threads. Faults cannot wait, and stay open.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    size_t started = 0;
    while (started < workers_.size() && workers_[started]->Start()) ++started;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    workers_.resize(started);
  }

  ~Team() {
    if (!IsInThisProcess()) return;
    for (const auto& worker : workers_) worker->Stop();
  }

  bool Suits(int count) const { return count == count_ && IsInThisProcess(); }

  int Run(FTVMParallelLambda function, void* closure, int tasks) {
    tasks = std::min<int>(tasks, workers_.size() + 1);
    Barrier barrier;
    Job job = {function, closure, {&barrier, tasks}};
    for (int i = 0; i < tasks - 1; ++i) workers_[i]->Post(&job);
    int status = function(0, &job.group, closure);
    for (int i = 0; i < tasks - 1; ++i) {
      if (const int failure = workers_[i]->Collect()) status = failure;
    }
    return status;
  }

 private:
  // A forked child has the team's memory, but none of its threads.
  bool IsInThisProcess() const { return getpid() == process_; }

  const pid_t process_ = getpid();
  const int count_;
  std::vector<std::unique_ptr<Worker>> workers_;
};

// Each kernel borrows a team, so there are only as many as ever ran at once. There is no lock,
// which a fork could leave held.
std::atomic<Team*> idle_teams[64];

std::unique_ptr<Team> BorrowTeam(int count) {
  for (auto& place : idle_teams) {
    std::unique_ptr<Team> team(place.exchange(nullptr));
    if (team && team->Suits(count)) return team;
  }
  return std::make_unique<Team>(count);
}

void ReturnTeam(std::unique_ptr<Team> team) {
  for (auto& place : idle_teams) {
    team.reset(place.exchange(team.release()));
    if (!team) return;
  }
}

int RunInTurn(FTVMParallelLambda function, void* closure, int tasks) {
  // No kernel of ours waits at a barrier.
  TVMParallelGroupEnv group = {nullptr, tasks};
  int status = 0;
  for (int task = 0; task < tasks && status == 0; ++task) {
    announce_turn(true);
    status = function(task, &group, closure);
  }
  announce_turn(false);
  return status;
}

}  // namespace

int ThreadCount() {
  if (const int count = chosen_count) return count;
  const char* stated = std::getenv("TVM_NUM_THREADS");
  const int wanted = stated ? std::atoi(stated) : 0;
  return chosen_count = std::min(wanted > 0 ? wanted : CountFastCores(), kMaxThreads);
}

void SetThreadCount(int count) { chosen_count = std::clamp(count, 0, kMaxThreads); }

void RunTasksInTurn(void (*announce)(bool)) { announce_turn = announce; }

void StopWorkers() {
  for (auto& place : idle_teams) delete place.exchange(nullptr);
}

RunInProgress::RunInProgress() { ++runs_in_progress; }

RunInProgress::~RunInProgress() { --runs_in_progress; }

}  // namespace deploykit

// A kernel divides its work by the number of tasks that it is given, so fewer are always right.
int TVMBackendParallelLaunch(FTVMParallelLambda function, void* closure, int tasks) {
  using namespace deploykit;
  try {
    const int count = ThreadCount();
    if (count == 1) {
      Barrier barrier;
      TVMParallelGroupEnv group = {&barrier, 1};
      return function(0, &group, closure);
    }
    if (announce_turn) return RunInTurn(function, closure, count);
    std::unique_ptr<Team> team = BorrowTeam(count);
    const int status = team->Run(function, closure, tasks > 0 ? tasks : count);
    ReturnTeam(std::move(team));
    return status;
  } catch (const std::bad_alloc&) {
    TVMFFIErrorSetRaisedFromCStr("MemoryError", "out of memory");
    return -1;
  }
}

int TVMBackendParallelBarrier(int, TVMParallelGroupEnv* group) {
  auto& barrier = *static_cast<deploykit::Barrier*>(group->sync_handle);
  const int generation = barrier.generation;
  if (++barrier.arrived == group->num_task) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
  while (barrier.generation == generation) sched_yield();
  return 0;
}
