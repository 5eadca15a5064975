# Clock and memory: ThomasKaiser/sbc-bench, results/3rUb.txt, of a Quartz64. Cores and caches:
# Linux's rk356x-base.dtsi, by which there is no L2.
version: 1
extends: aarch64
description: Rockchip RK3566, as in Quartz64 and Orange Pi 3B
cpu: cortex-a55
features: [-aes, -sha2]
# It has the same instructions, and older QEMUs lack the A55.
emulator:
  cpu: cortex-a76
clock_mhz: 1800
cores: 4
caches: {l1_kb: 32, l3_kb: 512}
memory: {latency_ns: 178, bandwidth_mb_s: 5956}
