version: 1
description: Little-endian MIPS32r5 with vectors (MSA) and NaN2008, such as Ingenic X2000 and Baikal-T1
triple: mipsel-unknown-linux-musl
cpu: mips32r5
features: [+msa, +fp64, +nan2008]
toolchain:
  kind: zig
emulator:
  cpu: P5600
