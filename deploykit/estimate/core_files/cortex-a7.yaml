title: Cortex-A7
instruction_set: arm
cpus: [cortex-a7]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/cortex-a7.md
  h3: github.com/ThomasKaiser/sbc-bench, results/1iX4.txt

peak: {int8: 4, float32: 1, source: gcc guess}
# The second slot takes only branches and the simplest instructions. NEON takes both.
issue: {width: 2, units: {main: 1, divider: 1}, source: gcc}
branches: {taken: 1, mispredicted: 8, history_bits: 8, source: guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 13, source: h3 guess}
misses: {outstanding: 4, overlap: 2, source: guess}
prefetcher: {streams: 2, lines_ahead: 3, longest_stride: 1, source: guess}
typical: {clock_mhz: 1000, l1_kb: 32, l2_kb: 256, latency_ns: 184, bandwidth_mb_s: 1656, source: h3 guess}

timings:
  alu: {source: gcc}
  alu_shifted: {uses: [main], source: gcc}
  multiply: {uses: [issue, issue], latency: 2, accumulate: 1, source: gcc}
  divide: {uses: [issue, issue], cycles: 5, latency: 5, source: gcc}
  load: {uses: [main], wide: [issue, issue], bytes: 8, latency: 2, source: gcc}
  store: {uses: [main], wide: [issue, issue], bytes: 8, source: gcc}
  float: {uses: [main], latency: 4, source: gcc}
  float_multiply: {uses: [main], bytes: 4, latency: 4, source: gcc}
  float_multiply_add: {uses: [main], bytes: 4, latency: 8, accumulate: 4, source: gcc}
  float_divide: {uses: [divider], bytes: 4, cycles: 14, latency: 16, source: gcc}
  from_float_register: {uses: [main], latency: 2, source: gcc}
  vector: {uses: [issue, issue], bytes: 8, latency: 4, source: gcc}
  vector_multiply: {uses: [issue, issue], bytes: 4, latency: 4, accumulate: 2, source: gcc guess}
  vector_multiply_long: {uses: [issue, issue], bytes: 8, latency: 4, accumulate: 2, source: gcc guess}
  vector_narrow: {uses: [issue, issue], cycles: 2, latency: 4, source: gcc}
  vector_float: {uses: [issue, issue], bytes: 4, latency: 4, source: guess}
  vector_float_multiply_add: {uses: [issue, issue], bytes: 4, latency: 8, accumulate: 4, source: gcc guess}
  vector_load: {uses: [issue, issue], bytes: 8, latency: 2, source: gcc}
  vector_store: {uses: [issue, issue], bytes: 8, source: gcc}
