# Clock: Linux's imx6ull.dtsi. The chip is also sold for 528 and 900 MHz. Caches: NXP's reference
# manual. No measurement of its memory was found, so estimates take the core's typical one.
version: 1
extends: armhf
description: NXP i.MX 6ULL
cpu: cortex-a7
emulator:
  cpu: cortex-a7
clock_mhz: 792
cores: 1
caches: {l1_kb: 32, l2_kb: 128}
