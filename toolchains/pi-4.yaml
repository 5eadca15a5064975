# Clock and memory: ThomasKaiser/sbc-bench, results/3OBF.txt. Boards with the first revision of the
# chip run at 1500 MHz. Cores and caches: Raspberry Pi's documentation of the BCM2711.
version: 1
extends: aarch64
description: Raspberry Pi 4 B, with a 64-bit kernel
cpu: cortex-a72
features: [-aes, -sha2]
emulator:
  cpu: cortex-a72
clock_mhz: 1800
cores: 4
caches: {l1_kb: 32, l2_kb: 1024}
memory: {latency_ns: 135, bandwidth_mb_s: 4651}
