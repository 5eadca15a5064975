version: 1
description: 32-bit PowerPC with AltiVec, such as G4 and e600 (MPC7447, MPC8641)
triple: powerpc-unknown-linux-musl
cpu: "7400"
toolchain:
  kind: zig
emulator:
  cpu: "7400"
