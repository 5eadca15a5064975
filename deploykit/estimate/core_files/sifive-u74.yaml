title: SiFive U74
instruction_set: riscv
cpus: [sifive-u74]
lacks: [v]
sources:
  gcc: github.com/gcc-mirror/gcc, gcc/config/riscv/sifive-7.md
  jh7110: github.com/ThomasKaiser/sbc-bench, results/4xOY.txt

peak: {int8: 1, float32: 1, source: gcc}
# Pipe A loads and stores. Pipe B branches, multiplies and does floats. Either does the rest.
issue: {width: 2, units: {a: 1, b: 1, divider: 1}, source: gcc}
branches: {taken: 1, mispredicted: 5, history_bits: 8, source: guess}
caches: {line_bytes: 64, l1_ways: 4, l2_cycles: 17, source: jh7110 guess}
misses: {outstanding: 4, fill_cycles: 4, overlap: 0, source: guess}
prefetcher: {streams: 0, source: guess}
typical: {clock_mhz: 1500, l1_kb: 32, l2_kb: 2048, latency_ns: 146, bandwidth_mb_s: 1720, source: jh7110 guess}

timings:
  # A second, late ALU lets an addition or a branch follow a load or a multiply at once.
  alu: {late: 2, source: gcc}
  branch: {uses: [b], late: 2, source: gcc}
  multiply: {uses: [b], latency: 3, source: gcc}
  divide: {uses: [divider], cycles: 16, latency: 16, source: gcc}
  load: {uses: [a], latency: 3, source: gcc}
  store: {uses: [a], late: 2, source: gcc}
  float: {uses: [b], latency: 5, source: gcc}
  float_move: {uses: [b], latency: 2, source: gcc}
  float_divide: {uses: [divider], cycles: 27, latency: 27, source: gcc}
  float_load: {uses: [a], latency: 2, source: gcc}
  to_float_register: {uses: [a], latency: 2, source: gcc}
  from_float_register: {uses: [a], latency: 3, source: gcc}
