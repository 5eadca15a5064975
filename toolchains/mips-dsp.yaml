version: 1
extends: mips
description: Big-endian MIPS32r2 with the DSP extension and no FPU, such as AR9344 and QCA9563
features: [+dsp]
emulator:
  cpu: 24KEc
