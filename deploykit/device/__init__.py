"""Places where an agent runs, and sessions with them."""
