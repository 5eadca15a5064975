title: Cortex-A53
instruction_set: aarch64
cpus: [cortex-a53]
lacks: [dotprod, i8mm, fullfp16, sve]
sources:
  measured: github.com/ocxtal/insn_bench_aarch64, results/raspberry-pi-3_cortex-a53.md
  ncnn: github.com/Tencent/ncnn, docs/developer-guide/arm-a53-a55-dual-issue.md
  pi-3: github.com/ThomasKaiser/sbc-bench, results/1iI5.txt
  rk3328: github.com/ThomasKaiser/sbc-bench, results/1iFx.txt

peak: {int8: 8, float32: 4, source: measured}
# NEON is two halves. A vector load takes one, so it cannot pair with an operation on 128 bits.
issue: {width: 2, units: {memory: 1, multiplier: 1, neon: 2, divider: 1}, source: measured ncnn}
branches: {taken: 1, mispredicted: 8, history_bits: 8, source: guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 13, source: pi-3 guess}
misses: {outstanding: 6, stores: 2, fill_cycles: 3, overlap: 3, source: fitted guess}
prefetcher: {streams: 2, lines_ahead: 5, longest_stride: 4, source: fitted guess}
typical: {clock_mhz: 1400, l1_kb: 32, l2_kb: 512, latency_ns: 126, bandwidth_mb_s: 3130, source: rk3328 guess}

timings:
  alu: {source: measured}
  alu_shifted: {latency: 2, source: measured}
  # It can pair with the comparison before it.
  branch: {late: 1, source: guess}
  multiply: {uses: [multiplier], latency: 3, accumulate: 1, source: measured}
  multiply_long: {uses: [multiplier], cycles: 2, latency: 4, accumulate: 2, source: measured}
  multiply_high: {uses: [multiplier], cycles: 4, latency: 6, source: measured}
  divide: {uses: [multiplier], cycles: 8, latency: 8, source: guess}
  load: {uses: [memory], bytes: 8, latency: 2, source: measured guess}
  store: {uses: [memory], bytes: 16, late: 2, source: measured}
  float: {uses: [neon], latency: 4, source: measured}
  float_move: {uses: [neon], latency: 2, source: measured}
  float_multiply_add: {uses: [neon], latency: 8, accumulate: 4, source: measured}
  float_divide: {uses: [divider], cycles: 10, latency: 13, source: guess}
  float_load: {uses: [memory, neon], bytes: 8, latency: 3, accumulate: 1, source: measured ncnn}
  to_float_register: {uses: [neon], latency: 3, accumulate: 1, source: measured ncnn}
  vector: {uses: [neon], wide: [neon, neon], latency: 2, source: measured}
  vector_widen: {uses: [neon], wide: [neon, neon], latency: 3, source: measured}
  vector_narrow: {uses: [neon], latency: 4, source: measured}
  vector_table: {uses: [neon, neon], bytes: 16, latency: 3, source: measured}
  vector_accumulate: {uses: [neon, neon], bytes: 8, latency: 4, accumulate: 2, source: measured}
  vector_multiply: {uses: [neon], wide: [neon, neon], latency: 4, accumulate: 1, source: measured}
  vector_float: {uses: [neon], wide: [neon, neon], latency: 4, source: measured}
  vector_float_multiply_add: {uses: [neon], wide: [neon, neon], latency: 8, accumulate: 4, source: measured}
