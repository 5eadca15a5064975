version: 1
description: NVIDIA Jetson Orin, with a stock TVM server
triple: aarch64-unknown-linux-gnu
cpu: cortex-a78
toolchain:
  kind: zig
  glibc: "2.31"
gpu:
  arch: sm_87
  threads_per_block: 1024
  shared_memory_kb: 48
  warp_size: 32
