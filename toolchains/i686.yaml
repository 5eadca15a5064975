version: 1
description: 32-bit x86 with SSE2, from Pentium 4 and Atom on
triple: i686-unknown-linux-musl
cpu: pentium4
toolchain:
  kind: zig
emulator:
  cpu: pentium3,+sse2
