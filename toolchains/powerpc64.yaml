version: 1
description: Big-endian 64-bit PowerPC, such as e5500, ELFv2
triple: powerpc64-unknown-linux-musl
cpu: e5500
toolchain:
  kind: zig
emulator:
  cpu: e5500
