version: 1
description: Big-endian ARMv7 with glibc, by GCC if it is installed, else by zig
triple: armeb-unknown-linux-gnueabi
cpu: cortex-a9
features: [+neon]
toolchain:
  kind: gnu
  prefix: armeb-linux-gnueabi-
  glibc: "2.19"
emulator:
  cpu: cortex-a9
