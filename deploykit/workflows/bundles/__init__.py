"""From what a verb is given to a bundle that can run: compiled, reweighted, or checked."""
