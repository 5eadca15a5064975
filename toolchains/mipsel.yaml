version: 1
description: Little-endian MIPS32r2 with no FPU
triple: mipsel-unknown-linux-musl
cpu: mips32r2
features: [+soft-float]
toolchain:
  kind: zig
emulator:
  cpu: 24Kc
