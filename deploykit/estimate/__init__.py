"""Cycles from a run under QEMU. The plugin in native/qemu/estimate.c does the timing."""
