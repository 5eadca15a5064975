"""Tensors, datasets and the files that hold them."""
