version: 1
description: Big-endian MIPS64r2 with no FPU, n64 ABI, such as Octeon in EdgeRouters
triple: mips64-unknown-linux-musl
cpu: mips64r2
features: [+soft-float]
toolchain:
  kind: zig
emulator:
  cpu: Octeon68XX
