"""The parts of `ci`: its file, the checks of a cell, and their scheduling."""
