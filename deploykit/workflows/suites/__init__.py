"""Chooses a model's cases, has the reference answer them, and records them in a bundle."""
