"""The parts of `ci`: its file, the checks of a cell, their scheduling, and the baseline."""
