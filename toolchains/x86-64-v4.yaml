version: 1
description: x86-64 with AVX-512, which QEMU cannot emulate
triple: x86_64-unknown-linux-musl
cpu: x86-64-v4
toolchain:
  kind: zig
emulator:
  cpu: max
