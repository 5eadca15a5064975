"""Turns a model over a sliding window into one that computes only its new rows."""
