version: 1
description: 32-bit PowerPC with an FPU, such as e300
triple: powerpc-unknown-linux-musl
cpu: 603e
toolchain:
  kind: zig
emulator:
  cpu: 603e
