version: 1
description: ARMv8, such as Raspberry Pi 3 and later
triple: aarch64-unknown-linux-musl
cpu: cortex-a53
features: [-aes, -sha2]
toolchain:
  kind: zig
emulator:
  cpu: cortex-a53
