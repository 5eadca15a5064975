"""Finds where and why a verify failed, by walking through the model kernel by kernel."""
