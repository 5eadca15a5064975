// Gives an exported model a parallel_for, and checks that it stays within its workspace.
#include <net.h>
#include <string.h>

enum { kThreads = 5, kGuardBytes = 4096 };

static float x[NET_INPUT0_COUNT], alone[NET_OUTPUT0_COUNT], shared[NET_OUTPUT0_COUNT];
static char workspace[1 + NET_WORKSPACE_BYTES_FOR(kThreads) + kGuardBytes];

static void backwards(void* most, void (*task)(void*, int), void* closure, int count) {
  if (count > *(int*)most) *(int*)most = count;
  while (count--) task(closure, count);
}

int main(void) {
  int most = 0;
  const net_options options = {kThreads, backwards, &most, 0, 0};
  for (size_t i = 0; i < NET_INPUT0_COUNT; ++i) x[i] = (float)(i % 23) / 7;
  if (net_run(x, alone, workspace) || net_run_with(x, shared, workspace + 1, &options)) return 1;
  if (most != kThreads || memcmp(alone, shared, sizeof(alone)) != 0) return 2;
  for (size_t i = sizeof(workspace) - kGuardBytes; i < sizeof(workspace); ++i) {
    if (workspace[i]) return 3;
  }
  // One array may be both the input and the output.
  return net_run(x, x, workspace) || memcmp(x, alone, sizeof(alone)) != 0 ? 4 : 0;
}
