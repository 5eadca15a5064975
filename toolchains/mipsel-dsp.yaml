version: 1
extends: mipsel
description: Little-endian MIPS32r2 with the DSP extension and no FPU, such as MT7620, MT7621 and MT7628
features: [+dsp]
emulator:
  cpu: 24KEc
