"""The cross-compiler and linker, and checks on what they produce."""
