version: 1
description: IBM Z, from z196 on
triple: s390x-unknown-linux-musl
cpu: z196
toolchain:
  kind: zig
emulator:
  cpu: qemu
