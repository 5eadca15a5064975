version: 1
description: Big-endian ARMv5 (BE32), such as XScale IXP4xx, soft float
triple: armeb-unknown-linux-musleabi
cpu: xscale
toolchain:
  kind: zig
emulator:
  cpu: pxa255
