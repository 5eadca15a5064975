version: 1
description: RV64GC
triple: riscv64-unknown-linux-musl
cpu: sifive-u54
toolchain:
  kind: zig
emulator:
  cpu: sifive-u54
