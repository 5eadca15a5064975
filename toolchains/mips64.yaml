version: 1
description: Big-endian MIPS64r2, n64 ABI, hard float
triple: mips64-unknown-linux-musl
cpu: mips64r2
toolchain:
  kind: zig
emulator:
  cpu: 5KEf
