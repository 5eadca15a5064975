"""What `export` writes: the runtime's SDK or a model on its own, and build files for both."""
