version: 1
description: The machine that deploykit runs on, with every feature of its CPU
triple: native
cpu: native
toolchain:
  kind: zig
