"""Attention in one kernel, and the key-value cache that it reads."""
