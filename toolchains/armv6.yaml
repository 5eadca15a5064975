version: 1
description: ARMv6 with VFP, such as Raspberry Pi Zero and 1
triple: arm-unknown-linux-musleabihf
cpu: arm1176jzf-s
toolchain:
  kind: zig
emulator:
  cpu: arm1176
