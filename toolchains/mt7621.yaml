# From OpenWrt's boot log on a Xiaomi AC2100. Linux shows four processors, since each core runs two
# threads. No measurement of its memory was found, so estimates take the core's typical one.
version: 1
extends: mipsel-dsp
description: MediaTek MT7621A, as in many routers
clock_mhz: 880
cores: 2
caches: {l1_kb: 32, l2_kb: 256}
