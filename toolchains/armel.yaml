version: 1
description: Little-endian ARMv5TE with no FPU, such as Kirkwood and ARM926
triple: arm-unknown-linux-musleabi
cpu: arm926ej-s
toolchain:
  kind: zig
emulator:
  cpu: arm926
