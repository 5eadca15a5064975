"""Profiles: what a target is."""
