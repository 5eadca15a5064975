"""Loops for a stage that reduces nothing."""
