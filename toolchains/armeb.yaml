version: 1
description: Big-endian ARMv7 (BE8) with NEON, EABI, static
triple: armeb-unknown-linux-musleabi
cpu: cortex-a9
features: [+neon]
toolchain:
  kind: zig
emulator:
  cpu: cortex-a9
