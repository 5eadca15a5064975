version: 1
description: x86-64 with SSE4.2
triple: x86_64-unknown-linux-musl
cpu: x86-64-v2
toolchain:
  kind: zig
emulator:
  cpu: Nehalem
