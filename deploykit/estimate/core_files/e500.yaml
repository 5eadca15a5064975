title: PowerPC e500
instruction_set: powerpc
cpus: [e500, "8548", ppc/e500, ppc/e500v1, ppc/e500v2]
lacks: [altivec]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/rs6000/8540.md

peak: {int8: 1, float32: null, source: gcc}
# Each unit has a short queue, so one that waits does not hold the others up at once.
issue: {width: 2, lookahead: 2, units: {memory: 1, multiplier: 1}, source: gcc guess}
branches: {taken: 1, mispredicted: 5, source: guess}
caches: {line_bytes: 32, l1_ways: 8, l2_cycles: 18, source: guess}
misses: {outstanding: 4, fill_cycles: 4, overlap: 4, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 800, l1_kb: 32, l2_kb: 256, latency_ns: 120, bandwidth_mb_s: 1000, source: guess}

timings:
  alu: {source: gcc}
  multiply: {uses: [multiplier], latency: 4, source: gcc}
  divide: {uses: [multiplier], cycles: 14, latency: 14, source: gcc}
  load: {uses: [memory], bytes: 4, latency: 3, source: gcc}
  store: {uses: [memory], bytes: 4, late: 2, source: gcc guess}
  float_divide: {uses: [multiplier], cycles: 29, latency: 29, source: gcc}
