version: 1
description: x86-64 with AVX2 and FMA
triple: x86_64-unknown-linux-musl
cpu: x86-64-v3
toolchain:
  kind: zig
emulator:
  cpu: max
