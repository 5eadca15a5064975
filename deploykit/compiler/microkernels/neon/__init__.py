"""Whole inner loops for NEON, as assembly: one template for each family, ordered for a core."""
