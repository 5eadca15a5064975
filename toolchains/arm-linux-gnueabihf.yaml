version: 1
description: ARMv7 with NEON and glibc, by Debian's cross compiler
triple: arm-unknown-linux-gnueabihf
cpu: cortex-a9
features: [+neon]
toolchain:
  kind: gnu
  prefix: arm-linux-gnueabihf-
emulator:
  cpu: cortex-a9
