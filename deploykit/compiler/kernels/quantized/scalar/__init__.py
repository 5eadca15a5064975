"""Quantized layers on cores without vectors, where one multiply is made to give several products.

Every method is exact for any bytes: each sum has a field of its own, which it cannot outgrow.
"""
