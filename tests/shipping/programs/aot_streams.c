// Two streams of one exported model take turns, and neither disturbs the other.
#include <net.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) return __LINE__

static char workspace[NET_WORKSPACE_BYTES];

static int step(net_state* state, int64_t batch, float level, float* y) {
  const float x[NET_INPUT0_COUNT] = {level, 1, 2, 3, 4, 5, 6, level};
  const int64_t shape[] = {batch, 4};
  int64_t y_shape[NET_OUTPUT0_RANK];
  memset(workspace, 0xff, sizeof(workspace));
  const int status = net_run(x, shape, y, y_shape, state, workspace);
  return status ? status : -(y_shape[0] != batch || y_shape[1] != 4);
}

int main(void) {
  static net_state first, second, kept;
  float alone[3][NET_OUTPUT0_COUNT] = {{0}}, y[NET_OUTPUT0_COUNT] = {0}, other[NET_OUTPUT0_COUNT];
  net_reset(&first);
  for (int i = 0; i < 3; ++i) CHECK(step(&first, 2, 7, alone[i]) == 0);
  CHECK(alone[0][0] != alone[1][0]);
  net_reset(&first);
  net_reset(&second);
  for (int i = 0; i < 3; ++i) {
    CHECK(step(&second, 1, -50, other) == 0);
    CHECK(step(&first, 2, 7, y) == 0);
    CHECK(memcmp(y, alone[i], sizeof(y)) == 0);
  }
  memcpy(&kept, &first, sizeof(kept));
  CHECK(step(&first, 1, 7, y) == NET_BAD_DATA);
  CHECK(step(&first, 4, 7, y) == NET_TOO_LARGE);
  CHECK(memcmp(&kept, &first, sizeof(kept)) == 0);
  // The history may be 9 long when a run starts.
  for (int i = 3; i <= 9; ++i) CHECK(step(&first, 2, 7, y) == 0);
  CHECK(step(&first, 2, 7, y) == NET_TOO_LARGE);
  return 0;
}
