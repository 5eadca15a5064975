title: Cortex-A76
instruction_set: aarch64
cpus: [cortex-a76]
lacks: [i8mm, bf16, sve]
# The Neoverse N1 is this core, made for servers.
sources:
  measured: github.com/ocxtal/insn_bench_aarch64, results/aws_graviton2.md
  llvm: github.com/llvm/llvm-project, llvm/lib/Target/AArch64/AArch64SchedNeoverseN1.td
  pi-5: github.com/ThomasKaiser/sbc-bench, results/Au3jaA.txt
  rk3588: github.com/ThomasKaiser/sbc-bench, results/41BH.txt

peak: {int8: 32, float32: 8, source: measured}
issue:
  width: 4
  lookahead: 20
  units: {alu: 3, multiplier: 1, memory: 2, neon: 2, neon_multiplier: 1, neon_shifter: 1, divider: 1}
  source: measured llvm guess
branches: {taken: 1, mispredicted: 11, history_bits: 12, source: guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 6, l3_cycles: 40, source: rk3588 guess}
misses: {outstanding: 32, stores: 16, fill_cycles: 1, overlap: 20, source: fitted guess}
prefetcher: {streams: 16, lines_ahead: 16, longest_stride: 32, source: guess}
typical: {clock_mhz: 2400, l1_kb: 64, l2_kb: 512, l3_kb: 2048, latency_ns: 98, bandwidth_mb_s: 10546, source: pi-5 guess}

timings:
  alu: {uses: [alu], source: measured}
  branch: {source: llvm}
  multiply: {uses: [alu, multiplier], latency: 2, accumulate: 1, source: llvm}
  multiply_long: {uses: [multiplier], cycles: 3, latency: 4, accumulate: 3, source: llvm}
  multiply_high: {uses: [multiplier], cycles: 4, latency: 5, source: llvm}
  divide: {uses: [multiplier], cycles: 5, latency: 12, source: llvm}
  load: {uses: [memory], bytes: 8, latency: 4, source: measured}
  store: {uses: [memory], bytes: 8, late: 19, source: measured guess}
  float: {uses: [neon], latency: 2, source: measured}
  float_multiply: {uses: [neon], latency: 3, source: measured}
  float_multiply_add: {uses: [neon], latency: 4, accumulate: 2, source: measured}
  float_divide: {uses: [divider], cycles: 7, latency: 10, source: llvm}
  float_load: {uses: [memory], bytes: 16, latency: 5, source: measured}
  float_store: {uses: [memory, neon], bytes: 8, late: 19, source: llvm guess}
  to_float_register: {uses: [multiplier], latency: 5, accumulate: 2, source: measured llvm}
  from_float_register: {uses: [neon, neon_shifter], latency: 2, source: llvm}
  vector: {uses: [neon], latency: 2, source: measured}
  vector_shift: {uses: [neon, neon_shifter], latency: 2, source: measured}
  vector_narrow: {uses: [neon, neon_shifter], latency: 4, source: measured}
  vector_table: {uses: [neon], bytes: 32, latency: 2, source: measured}
  vector_reduce: {uses: [neon, neon_shifter], latency: 4, source: llvm}
  vector_accumulate: {uses: [neon, neon_shifter], latency: 4, accumulate: 1, source: llvm}
  vector_multiply: {uses: [neon, neon_multiplier], bytes: 8, latency: 5, accumulate: 2, source: measured}
  vector_multiply_long: {uses: [neon, neon_multiplier], latency: 4, accumulate: 1, source: measured}
  vector_dot: {uses: [neon], latency: 3, accumulate: 1, source: measured guess}
  vector_float_multiply: {uses: [neon], latency: 3, source: measured}
  vector_float_multiply_add: {uses: [neon], latency: 4, accumulate: 2, source: measured}
  vector_convert: {uses: [neon, neon_multiplier], bytes: 8, latency: 4, source: measured}
  vector_load_lane: {uses: [memory, neon], latency: 7, accumulate: 2, source: measured}
  vector_load_interleaved: {uses: [memory, neon], bytes: 12, latency: 7, source: measured}
