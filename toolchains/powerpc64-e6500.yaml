# LLVM does not know the e6500, which is an e5500 with AltiVec.
version: 1
extends: powerpc64
description: Big-endian 64-bit PowerPC with AltiVec, such as e6500 (T2080, T4240), ELFv2
features: [+altivec]
emulator:
  cpu: e6500
