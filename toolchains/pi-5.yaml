# Clock, cores and caches: Raspberry Pi's documentation of the BCM2712. Memory:
# ThomasKaiser/sbc-bench, results/Au3jaA.txt.
version: 1
extends: aarch64-dotprod
description: Raspberry Pi 5
clock_mhz: 2400
cores: 4
caches: {l1_kb: 64, l2_kb: 512, l3_kb: 2048}
memory: {latency_ns: 98, bandwidth_mb_s: 10546}
