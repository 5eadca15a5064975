version: 1
description: ARMv7 with NEON, hard float
triple: arm-unknown-linux-musleabihf
cpu: cortex-a9
features: [+neon]
toolchain:
  kind: zig
emulator:
  cpu: cortex-a9
