# Clock and memory: ThomasKaiser/sbc-bench, results/3Njz.txt. Cache: Linux's bcm2835.dtsi, by which
# the L2 is the GPU's.
version: 1
extends: armv6
description: Raspberry Pi Zero and Zero W
clock_mhz: 1000
cores: 1
caches: {l1_kb: 16}
memory: {latency_ns: 236, bandwidth_mb_s: 852}
