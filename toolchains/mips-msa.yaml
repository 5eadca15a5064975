version: 1
description: Big-endian MIPS32r5 with vectors (MSA) and NaN2008, such as P5600
triple: mips-unknown-linux-musl
cpu: mips32r5
features: [+msa, +fp64, +nan2008]
toolchain:
  kind: zig
emulator:
  cpu: P5600
