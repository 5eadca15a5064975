version: 1
description: 32-bit PowerPC with no classic FPU, such as e500v2 (P1010, P2020)
triple: powerpc-unknown-linux-musleabi
cpu: ppc
features: [-hard-float, +msync]
toolchain:
  kind: zig
emulator:
  cpu: e500v2
