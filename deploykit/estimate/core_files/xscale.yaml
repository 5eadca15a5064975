title: XScale
instruction_set: arm
cpus: [xscale]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/arm/arm-generic.md

peak: {int8: 1, float32: null, source: guess}
issue: {width: 1, units: {multiplier: 1}, source: gcc}
branches: {taken: 1, mispredicted: 4, source: guess}
caches: {line_bytes: 32, l1_ways: 32, l2_cycles: 20, source: guess}
misses: {outstanding: 4, fill_cycles: 4, overlap: 2, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 533, l1_kb: 32, latency_ns: 200, bandwidth_mb_s: 250, source: guess}

timings:
  alu: {source: gcc}
  # It takes from one cycle to three, by the size of an operand.
  multiply: {uses: [multiplier], cycles: 2, latency: 3, accumulate: 2, source: guess}
  multiply_16: {uses: [multiplier], latency: 2, accumulate: 1, source: guess}
  multiply_long: {uses: [multiplier], cycles: 4, latency: 5, accumulate: 4, source: gcc guess}
  load: {uses: [issue], bytes: 4, latency: 3, source: gcc}
  store: {uses: [issue], bytes: 4, source: gcc}
