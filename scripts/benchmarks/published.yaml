# ncnn's times on one thread, as others measured them on real boards.
#
# ms       The `min` column of benchmark/README.md in github.com/Tencent/ncnn at a4d2ea1, from `line` on.
#          The clocks are from its headings.
# ncnn     The wheel whose date is nearest to that on which the times were `added`.
# memory   From that `log` in github.com/ThomasKaiser/sbc-bench at 53f7951, of the same chip: a
#          random read in 16 MB, and twice memcpy. A board without it has its core's typical memory.
# caches   Recalled from the makers' data sheets, and not checked against them.
#
# The boards are all that have a listing on one thread, from 2022 or later, that is known to be of a
# core with a model and a wheel. So these are left out: listings that were free to run on big or
# little cores, and the Pi Zero 2 and Snapdragon 410, which do not say if they ran 32-bit code.
# The networks are three small ones in float and the two smallest in int8, since QEMU is slow.
#
# A figure is set aside if the positions of its board and its network add up to an odd number.
# Only the others may be looked at while a model is changed. Add boards at the end.
networks: # and the side of each one's input
  blazeface: 128
  shufflenet_v2: 224
  squeezenet: 227
  squeezenet_int8: 227
  mobilenet_int8: 224
boards:
  - name: Raspberry Pi 3 B+
    core: cortex-a53
    clock_mhz: 1400
    caches: {l1_kb: 32, l2_kb: 512}
    memory: {latency_ns: 161, bandwidth_mb_s: 2454}
    log: results/1iI5.txt
    line: 1800
    added: 2023-06
    ncnn: 1.0.20230517
    ms: [22.75, 74.28, 125.34, 135.56, 181.34]
  - name: RK3399, little core
    core: cortex-a53
    clock_mhz: 1500
    caches: {l1_kb: 32, l2_kb: 512}
    memory: {latency_ns: 164, bandwidth_mb_s: 4058}
    log: results/1iFz.txt
    line: 3389
    added: 2022-01
    ncnn: 1.0.20221128
    ms: [25.81, 75.59, 129.63, 124.10, 175.55]
  - name: EAIDK 310 (RK3228H)
    core: cortex-a53
    clock_mhz: 1300
    caches: {l1_kb: 32, l2_kb: 256}
    line: 4114
    added: 2022-01
    ncnn: 1.0.20221128
    ms: [31.31, 100.86, 152.15, 143.22, 199.91]
  - name: AX630C
    core: cortex-a53
    clock_mhz: 1200
    caches: {l1_kb: 32, l2_kb: 256}
    line: 9464
    added: 2024-07
    ncnn: 1.0.20240820
    ms: [22.64, 74.30, 129.78, 123.08, 196.00]
  - name: Arduino UNO Q (QRB2210)
    core: cortex-a53
    clock_mhz: 2000
    caches: {l1_kb: 32, l2_kb: 512}
    line: 9667
    added: 2025-12
    ncnn: 1.0.20260114
    ms: [13.90, 47.57, 94.15, 78.23, 123.70]
  - name: RK3588, little core
    core: cortex-a55
    clock_mhz: 1800
    caches: {l1_kb: 32, l2_kb: 128, l3_kb: 3072}
    memory: {latency_ns: 110, bandwidth_mb_s: 12228}
    log: results/41BH.txt
    line: 2803
    added: 2022-05
    ncnn: 1.0.20221128
    ms: [41.12, 56.85, 83.46, 101.39, 111.66]
  - name: Rock 3A (RK3568)
    core: cortex-a55
    clock_mhz: 2000
    caches: {l1_kb: 32, l3_kb: 512}
    memory: {latency_ns: 156, bandwidth_mb_s: 6298}
    log: results/40TX.txt
    line: 3132
    added: 2022-01
    ncnn: 1.0.20221128
    ms: [31.89, 39.64, 62.47, 67.23, 75.00]
  - name: Station M2 (RK3566)
    core: cortex-a55
    clock_mhz: 1800
    caches: {l1_kb: 32, l3_kb: 512}
    memory: {latency_ns: 178, bandwidth_mb_s: 5954}
    log: results/3rUb.txt
    line: 3223
    added: 2023-08
    ncnn: 1.0.20230816
    ms: [11.55, 32.58, 47.01, 63.30, 63.90]
  - name: Orange Pi CM4 (RK3566)
    core: cortex-a55
    clock_mhz: 1800
    caches: {l1_kb: 32, l3_kb: 512}
    memory: {latency_ns: 178, bandwidth_mb_s: 5954}
    log: results/3rUb.txt
    line: 3730
    added: 2024-07
    ncnn: 1.0.20240820
    ms: [12.18, 33.43, 47.26, 50.80, 58.34]
  - name: Raspberry Pi 4 B
    core: cortex-a72
    clock_mhz: 1800
    caches: {l1_kb: 32, l2_kb: 1024}
    memory: {latency_ns: 135, bandwidth_mb_s: 4650}
    log: results/3OBF.txt
    line: 1884
    added: 2023-06
    ncnn: 1.0.20230517
    ms: [12.54, 41.62, 73.35, 69.17, 84.66]
  - name: RK3399, big core
    core: cortex-a72
    clock_mhz: 1800
    caches: {l1_kb: 32, l2_kb: 1024}
    memory: {latency_ns: 168, bandwidth_mb_s: 8204}
    log: results/1iFz.txt
    line: 3309
    added: 2022-01
    ncnn: 1.0.20221128
    ms: [12.28, 37.72, 71.35, 60.39, 80.14]
  - name: Raspberry Pi 5
    core: cortex-a76
    clock_mhz: 2400
    caches: {l1_kb: 64, l2_kb: 512, l3_kb: 2048}
    memory: {latency_ns: 98, bandwidth_mb_s: 10546}
    log: results/Au3jaA.txt
    line: 1971
    added: 2023-12
    ncnn: 1.0.20240102
    ms: [2.98, 7.07, 11.77, 11.67, 14.38]
  - name: RK3588, big core
    core: cortex-a76
    clock_mhz: 2400
    caches: {l1_kb: 64, l2_kb: 512, l3_kb: 3072}
    memory: {latency_ns: 105, bandwidth_mb_s: 21628}
    log: results/41BH.txt
    line: 2723
    added: 2022-05
    ncnn: 1.0.20221128
    ms: [8.80, 15.82, 25.04, 26.29, 32.51]
  - name: Banana Pi M2 Zero (H2+)
    core: cortex-a7
    clock_mhz: 1200
    caches: {l1_kb: 32, l2_kb: 512}
    memory: {latency_ns: 184, bandwidth_mb_s: 1656}
    log: results/1iX4.txt
    line: 2285
    added: 2022-01
    ncnn: 1.0.20250428
    ms: [100.48, 322.41, 602.97, 431.18, 556.74]
  - name: i.MX7 Dual
    core: cortex-a7
    clock_mhz: 1000
    caches: {l1_kb: 32, l2_kb: 512}
    line: 4932
    added: 2022-01
    ncnn: 1.0.20250428
    ms: [76.46, 229.27, 408.39, 290.25, 434.95]
  - name: AX620A
    core: cortex-a7
    clock_mhz: 1000
    caches: {l1_kb: 32, l2_kb: 256}
    line: 7466
    added: 2022-05
    ncnn: 1.0.20250428
    ms: [86.77, 288.44, 530.57, 359.74, 532.60]
  - name: Z7-Lite (Zynq 7020)
    core: cortex-a9
    clock_mhz: 766
    caches: {l1_kb: 32, l2_kb: 512}
    line: 4996
    added: 2022-01
    ncnn: 1.0.20250428
    ms: [109.40, 331.03, 637.19, 390.31, 437.28]
