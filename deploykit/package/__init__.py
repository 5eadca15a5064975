"""Finished artefacts: bundles, static libraries, runners and the SDK."""
