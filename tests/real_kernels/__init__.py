"""Boards with real kernels under qemu-system, made from Debian's packages."""
