# From ThomasKaiser/sbc-bench, results/4xOY.txt.
version: 1
extends: riscv64
description: StarFive VisionFive 2 (JH7110)
cpu: sifive-u74
features: [+zba, +zbb]
emulator:
  cpu: rv64,zba=true,zbb=true
clock_mhz: 1500
cores: 4
caches: {l1_kb: 32, l2_kb: 2048}
memory: {latency_ns: 146, bandwidth_mb_s: 1724}
