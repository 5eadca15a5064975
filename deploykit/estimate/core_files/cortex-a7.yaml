title: Cortex-A7
instruction_set: arm
cpus: [cortex-a7]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/cortex-a7.md
  measured: hardwarebug.org/2014/05/15/cortex-a7-instruction-cycle-timings
  floats: wlog.flatlib.jp/2014/2/14
  h3: github.com/ThomasKaiser/sbc-bench, results/1iX4.txt

peak: {int8: 4, float32: 1, source: floats gcc}
# The second slot takes only branches and the simplest instructions. NEON takes both.
issue: {width: 2, units: {main: 1, divider: 1}, source: gcc}
branches: {taken: 1, mispredicted: 8, history_bits: 8, source: guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 13, source: h3 guess}
misses: {outstanding: 2, stores: 1, fill_cycles: 4, overlap: 0, source: fitted guess}
prefetcher: {streams: 1, lines_ahead: 3, longest_stride: 1, source: fitted guess}
typical: {clock_mhz: 1000, l1_kb: 32, l2_kb: 256, latency_ns: 184, bandwidth_mb_s: 1656, source: h3 guess}

timings:
  alu: {source: gcc}
  alu_two_registers: {uses: [main], source: gcc measured}
  # It can pair with the comparison before it.
  branch: {late: 1, source: guess}
  multiply: {uses: [issue, issue], latency: 3, accumulate: 1, source: gcc measured}
  divide: {uses: [issue, issue], cycles: 8, latency: 10, source: measured guess}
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
  vector_float: {uses: [issue, issue], bytes: 4, latency: 4, source: floats gcc}
  vector_float_multiply_add: {uses: [issue, issue], bytes: 4, latency: 8, accumulate: 4, source: floats gcc}
  vector_load: {uses: [issue, issue], bytes: 8, latency: 2, source: gcc}
  vector_store: {uses: [issue, issue], bytes: 8, source: gcc}
