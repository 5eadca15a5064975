# Clock and memory: ThomasKaiser/sbc-bench, results/3E85.txt. Cores and caches: Linux's
# bcm2837.dtsi, since the RP3A0 holds that die.
version: 1
extends: aarch64
description: Raspberry Pi Zero 2 W, with a 64-bit kernel
clock_mhz: 1000
cores: 4
caches: {l1_kb: 32, l2_kb: 512}
memory: {latency_ns: 166, bandwidth_mb_s: 2591}
