title: ARM926EJ-S
instruction_set: arm
cpus: [arm926ej-s]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/arm926ejs.md

peak: {int8: 1, float32: null, source: gcc}
issue: {width: 1, source: gcc}
branches: {taken: 3, mispredicted: 0, source: guess}
caches: {line_bytes: 32, l1_ways: 4, l2_cycles: 20, source: guess}
misses: {outstanding: 1, fill_cycles: 4, overlap: 0, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 400, l1_kb: 16, latency_ns: 180, bandwidth_mb_s: 300, source: guess}

timings:
  alu: {source: gcc}
  multiply: {uses: [issue], cycles: 2, latency: 3, accumulate: 2, source: gcc}
  multiply_16: {latency: 2, accumulate: 1, source: gcc guess}
  multiply_long: {uses: [issue], cycles: 3, latency: 4, accumulate: 3, source: gcc}
  # GCC assumes the worst, which is a scaled offset.
  load: {uses: [issue], bytes: 4, latency: 2, source: gcc guess}
  store: {uses: [issue], bytes: 4, source: gcc}
