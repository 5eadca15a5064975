version: 1
description: Big-endian ARMv8
triple: aarch64_be-unknown-linux-musl
cpu: cortex-a53
toolchain:
  kind: zig
emulator:
  cpu: cortex-a53
