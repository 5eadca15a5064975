title: ARM1176
instruction_set: arm
cpus: [arm1176jzf-s, arm1176jz-s]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/arm1136jfs.md and vfp11.md
  pi-zero: github.com/ThomasKaiser/sbc-bench, results/3Njz.txt

peak: {int8: 2, float32: 1, source: gcc}
issue: {width: 1, units: {divider: 1}, source: gcc}
branches: {taken: 1, mispredicted: 6, source: gcc guess}
# The second level is the BCM2835's, which the core shares with the GPU.
caches: {line_bytes: 32, l1_ways: 4, l2_cycles: 50, source: pi-zero guess}
misses: {outstanding: 2, fill_cycles: 4, overlap: 2, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 1000, l1_kb: 16, l2_kb: 128, latency_ns: 236, bandwidth_mb_s: 850, source: pi-zero guess}

timings:
  alu: {source: gcc}
  multiply: {uses: [issue], cycles: 2, latency: 4, accumulate: 3, source: gcc}
  multiply_16: {latency: 3, accumulate: 2, source: gcc}
  multiply_long: {uses: [issue], cycles: 3, latency: 5, accumulate: 4, source: gcc}
  load: {uses: [issue], bytes: 8, latency: 3, source: gcc}
  store: {uses: [issue], bytes: 8, late: 1, source: gcc}
  float: {latency: 8, source: gcc}
  float_move: {latency: 4, source: gcc}
  float_multiply: {uses: [issue], bytes: 4, latency: 8, source: gcc}
  float_divide: {uses: [divider], bytes: 4, cycles: 15, latency: 19, source: gcc}
  float_load: {uses: [issue], bytes: 8, latency: 4, source: gcc}
