"""Winograd's 3x3 convolution: 4 outputs from 16 products in place of 36, or 16 from 36 of 144."""
