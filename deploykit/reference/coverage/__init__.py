"""Which parts of a model some inputs exercise, and a search for inputs that reach the rest."""
