title: Cortex-A9
instruction_set: arm
cpus: [cortex-a9]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/cortex-a9.md and cortex-a9-neon.md
  imx6: github.com/ThomasKaiser/sbc-bench, results/4132.txt

peak: {int8: 8, float32: 2, source: gcc}
# Integers run a little out of order. VFP and NEON do not, and take one instruction a cycle.
issue: {width: 2, units: {memory: 1, multiplier: 1, neon: 1, divider: 1}, source: gcc}
branches: {taken: 1, mispredicted: 11, history_bits: 8, source: guess}
caches: {line_bytes: 32, l1_ways: 4, l2_cycles: 28, source: imx6 guess}
misses: {outstanding: 2, stores: 1, fill_cycles: 4, overlap: 2, source: fitted guess}
prefetcher: {streams: 2, lines_ahead: 2, longest_stride: 1, source: fitted guess}
typical: {clock_mhz: 1000, l1_kb: 32, l2_kb: 512, latency_ns: 183, bandwidth_mb_s: 688, source: imx6 guess}

timings:
  alu: {source: gcc}
  alu_shifted: {latency: 2, source: gcc}
  # It can pair with the comparison before it.
  branch: {late: 1, source: guess}
  multiply: {uses: [multiplier], cycles: 2, latency: 4, accumulate: 2, source: gcc}
  multiply_16: {uses: [multiplier], latency: 3, accumulate: 1, source: gcc}
  multiply_long: {uses: [multiplier], cycles: 3, latency: 5, accumulate: 3, source: gcc}
  load: {uses: [memory], bytes: 8, latency: 3, source: gcc}
  store: {uses: [memory], bytes: 8, late: 2, source: gcc}
  float: {uses: [neon], latency: 4, source: gcc}
  float_move: {uses: [neon], latency: 1, source: gcc}
  float_multiply: {uses: [neon], bytes: 4, latency: 4, source: gcc}
  float_multiply_add: {uses: [neon], bytes: 4, latency: 8, accumulate: 4, source: gcc guess}
  float_divide: {uses: [divider], bytes: 4, cycles: 10, latency: 15, source: gcc guess}
  float_load: {uses: [memory, neon], bytes: 8, latency: 2, source: gcc}
  float_store: {uses: [memory, neon], bytes: 8, source: gcc}
  vector: {uses: [neon], latency: 3, source: gcc}
  vector_narrow: {uses: [neon], latency: 4, source: gcc}
  vector_permute: {uses: [neon], bytes: 12, latency: 2, source: gcc}
  vector_accumulate: {uses: [neon], latency: 6, accumulate: 2, source: gcc guess}
  vector_multiply: {uses: [neon], bytes: 8, latency: 6, accumulate: 2, source: gcc guess}
  vector_multiply_32: {uses: [neon], bytes: 4, latency: 7, accumulate: 4, source: gcc guess}
  vector_multiply_long: {uses: [neon], latency: 6, accumulate: 1, source: gcc guess}
  vector_float: {uses: [neon], bytes: 8, latency: 5, source: gcc}
  vector_float_multiply_add: {uses: [neon], bytes: 8, latency: 9, accumulate: 8, source: gcc guess}
  vector_load_lane: {uses: [memory, neon], cycles: 2, latency: 3, source: gcc}
