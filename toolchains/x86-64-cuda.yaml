version: 1
description: x86-64 with an Ampere or Ada GPU and a stock TVM server
triple: x86_64-unknown-linux-gnu
cpu: x86-64-v2
toolchain:
  kind: zig
  glibc: "2.28"
gpu:
  arch: sm_80
  threads_per_block: 1024
  shared_memory_kb: 48
  warp_size: 32
