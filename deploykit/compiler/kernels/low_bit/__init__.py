"""Products by weights of 2, 4 or 8 bits, each block of which has a scale."""
