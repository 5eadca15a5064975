"""The parts of `verify`: running its cases, judging them, and wording that."""
