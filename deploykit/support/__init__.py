"""Plumbing that every layer uses: files, the cache, processes and progress."""
