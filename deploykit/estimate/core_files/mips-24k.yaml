title: MIPS 24K
instruction_set: mips
# The 34K and 1004K add threads to the same pipeline.
cpus: [mips32r2/24kc, mips32r2/24kec, mips32r2/24kf, mips32r2/34kf]
lacks: [msa]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/mips/24k.md

peak: {int8: 1, float32: null, source: gcc}
# Three of `mul` can be in flight. Floats are those of the 24Kf, at half of the clock.
issue: {width: 1, units: {multiplier: 3, fpu: 1}, source: gcc}
branches: {taken: 1, mispredicted: 4, source: guess}
caches: {line_bytes: 32, l1_ways: 4, l2_cycles: 15, source: guess}
misses: {outstanding: 4, fill_cycles: 4, overlap: 2, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 580, l1_kb: 32, latency_ns: 140, bandwidth_mb_s: 400, source: guess}

timings:
  alu: {source: gcc}
  multiply: {uses: [multiplier], cycles: 5, latency: 5, source: gcc}
  multiply_hi_lo: {uses: [multiplier], source: gcc}
  move_hi_lo: {uses: [multiplier], latency: 5, source: gcc}
  divide: {uses: [multiplier, multiplier, multiplier], cycles: 36, latency: 36, source: gcc}
  load: {latency: 2, source: gcc}
  store: {source: gcc}
  float: {uses: [fpu], cycles: 2, latency: 8, source: gcc}
  float_move: {uses: [fpu], cycles: 2, latency: 4, source: gcc}
  float_divide: {uses: [fpu], cycles: 28, latency: 34, source: gcc}
  float_load: {uses: [fpu], cycles: 2, latency: 5, source: gcc}
  float_store: {uses: [fpu], cycles: 2, source: gcc}
