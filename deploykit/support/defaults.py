"""Defaults that the command line shows without importing what uses them."""

DEFAULT_TIMEOUT = 600.0
TRACKER_PORT = 9190
