# Clock: nihui/ncnn-small-board. A 3 B runs at 1200 MHz. Memory: ThomasKaiser/sbc-bench,
# results/1iI5.txt. Cores and caches: Linux's bcm2837.dtsi.
version: 1
extends: aarch64
description: Raspberry Pi 3 B+, with a 64-bit kernel
clock_mhz: 1400
cores: 4
caches: {l1_kb: 32, l2_kb: 512}
memory: {latency_ns: 161, bandwidth_mb_s: 2455}
