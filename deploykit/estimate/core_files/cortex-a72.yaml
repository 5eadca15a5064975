title: Cortex-A72
instruction_set: aarch64
cpus: [cortex-a72]
lacks: [dotprod, i8mm, fullfp16, sve]
sources:
  measured: github.com/ocxtal/insn_bench_aarch64, results/nxp_lx2160a_a72.md
  pi-4: github.com/ThomasKaiser/sbc-bench, results/3OBF.txt

peak: {int8: 8, float32: 4, source: measured}
# Of NEON's two pipes, one has the integer multiplier and the other the shifter.
# A result of 128 bits takes two slots of issue, so that there are three in two cycles at most.
issue:
  width: 3
  lookahead: 20
  units: {alu: 2, multiplier: 1, load: 1, store: 1, neon: 2, neon_multiplier: 1, neon_shifter: 1, divider: 1}
  source: measured guess
branches: {taken: 1, mispredicted: 15, history_bits: 12, source: guess}
caches: {line_bytes: 64, l1_ways: 2, l2_cycles: 17, source: pi-4 guess}
misses: {outstanding: 12, stores: 2, fill_cycles: 5, overlap: 20, source: fitted guess}
prefetcher: {streams: 8, lines_ahead: 8, longest_stride: 8, source: fitted guess}
typical: {clock_mhz: 1800, l1_kb: 32, l2_kb: 1024, latency_ns: 135, bandwidth_mb_s: 4650, source: pi-4 guess}

timings:
  alu: {uses: [alu], source: measured}
  alu_shifted: {uses: [multiplier], latency: 2, source: measured}
  branch: {source: guess}
  multiply: {uses: [multiplier], latency: 3, accumulate: 1, source: measured}
  multiply_long: {uses: [multiplier], cycles: 3, latency: 5, accumulate: 3, source: measured}
  multiply_high: {uses: [multiplier], cycles: 4, latency: 6, source: measured}
  divide: {uses: [multiplier], cycles: 8, latency: 8, source: guess}
  load: {uses: [load], bytes: 16, latency: 4, source: measured}
  store: {uses: [store], bytes: 8, late: 19, source: measured guess}
  prefetch: {uses: [load], source: guess}
  float: {uses: [neon], latency: 4, source: measured}
  float_move: {uses: [neon], latency: 3, source: measured}
  float_multiply_add: {uses: [neon], latency: 7, accumulate: 3, source: measured}
  float_divide: {uses: [divider], bytes: 8, cycles: 8, latency: 11, source: guess}
  to_float_register: {uses: [load], latency: 8, accumulate: 3, source: measured}
  from_float_register: {uses: [load], latency: 6, source: measured}
  vector: {uses: [neon], wide: [issue, issue, neon], latency: 3, source: measured}
  vector_shift: {uses: [neon, neon_shifter], wide: [issue, issue, neon, neon_shifter], latency: 3, source: measured}
  vector_narrow: {uses: [neon, neon_shifter], latency: 4, source: measured}
  vector_table: {uses: [neon], bytes: 16, cycles: 3, latency: 6, source: measured}
  vector_reduce: {uses: [neon, neon_shifter], latency: 6, source: measured}
  vector_accumulate: {uses: [neon, neon_shifter], wide: [issue, issue, neon, neon_shifter], latency: 4, accumulate: 1, source: measured}
  vector_multiply: {uses: [neon, neon_multiplier], bytes: 8, latency: 4, accumulate: 2, source: measured}
  vector_multiply_long: {uses: [neon, neon_multiplier], wide: [issue, issue, neon, neon_multiplier], latency: 4, accumulate: 1, source: measured}
  vector_float: {uses: [neon], wide: [issue, issue, neon, neon], latency: 4, source: measured}
  vector_float_multiply_add: {uses: [neon], wide: [issue, issue, neon, neon], latency: 7, accumulate: 3, source: measured}
  vector_convert: {uses: [neon, neon_multiplier], bytes: 8, latency: 4, source: measured}
  vector_load_lane: {uses: [load, neon], latency: 8, accumulate: 3, source: measured}
  vector_load_interleaved: {uses: [load, neon], bytes: 12, latency: 8, source: measured}
  vector_store_interleaved: {uses: [store], bytes: 6, late: 19, source: measured}
