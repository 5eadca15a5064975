version: 1
description: Big-endian MIPS32r2 with no FPU, as in most MIPS routers
triple: mips-unknown-linux-musl
cpu: mips32r2
features: [+soft-float]
toolchain:
  kind: zig
emulator:
  cpu: 24Kc
