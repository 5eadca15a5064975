version: 1
description: IBM Z with glibc, by Debian's cross compiler
triple: s390x-unknown-linux-gnu
cpu: z196
toolchain:
  kind: gnu
  prefix: s390x-linux-gnu-
emulator:
  cpu: qemu
