title: Cortex-A55
instruction_set: aarch64
cpus: [cortex-a55]
lacks: [i8mm, bf16, sve]
sources:
  llvm: github.com/llvm/llvm-project, llvm/lib/Target/AArch64/AArch64SchedA55.td
  ncnn: github.com/Tencent/ncnn, docs/developer-guide/arm-a53-a55-dual-issue.md
  a53: Taken to be as in cortex-a53.yaml
  rk3566: github.com/ThomasKaiser/sbc-bench, results/3rUb.txt
  rk3588: github.com/ThomasKaiser/sbc-bench, results/41BH.txt

peak: {int8: 16, float32: 4, source: a53 guess}
# Loads of 64 bits, and inserts, pair with anything.
issue: {width: 2, units: {load: 1, store: 1, multiplier: 1, neon: 2, divider: 1}, source: llvm ncnn}
branches: {taken: 1, mispredicted: 8, history_bits: 10, source: llvm guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 7, l3_cycles: 32, source: rk3588 rk3566 guess}
misses: {outstanding: 6, stores: 1, fill_cycles: 3, overlap: 0, source: fitted guess}
prefetcher: {streams: 4, lines_ahead: 4, longest_stride: 4, source: fitted guess}
typical: {clock_mhz: 1800, l1_kb: 32, l3_kb: 512, latency_ns: 178, bandwidth_mb_s: 5954, source: rk3566 guess}

timings:
  alu: {source: llvm}
  alu_shifted: {latency: 2, source: llvm}
  # It can pair with the comparison before it.
  branch: {late: 1, source: guess}
  multiply: {uses: [multiplier], latency: 3, accumulate: 1, source: llvm a53}
  multiply_long: {uses: [multiplier], cycles: 2, latency: 4, accumulate: 2, source: a53}
  multiply_high: {uses: [multiplier], cycles: 4, latency: 6, source: a53}
  divide: {uses: [multiplier], cycles: 8, latency: 8, source: llvm}
  load: {uses: [load], bytes: 8, latency: 2, source: a53}
  store: {uses: [store], bytes: 16, late: 2, source: llvm a53}
  float: {uses: [neon], latency: 4, source: llvm}
  float_move: {uses: [neon], latency: 3, source: llvm}
  float_divide: {uses: [divider], cycles: 10, latency: 13, source: llvm}
  float_load: {uses: [load], wide: [load, neon], bytes: 8, latency: 3, accumulate: 1, source: llvm ncnn}
  to_float_register: {latency: 2, accumulate: 1, source: ncnn guess}
  vector: {uses: [neon], wide: [neon, neon], latency: 2, source: a53}
  vector_widen: {uses: [neon], wide: [neon, neon], latency: 3, source: a53}
  vector_narrow: {uses: [neon], latency: 4, source: a53}
  vector_table: {uses: [neon, neon], bytes: 16, latency: 3, source: a53}
  vector_accumulate: {uses: [neon, neon], bytes: 8, latency: 4, accumulate: 2, source: a53}
  vector_multiply: {uses: [neon], wide: [neon, neon], latency: 4, accumulate: 1, source: a53}
  vector_float: {uses: [neon], wide: [neon, neon], latency: 4, source: llvm}
