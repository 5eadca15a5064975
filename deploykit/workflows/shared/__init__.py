"""What several verbs are made of: cases, streams, and the program of a bundle."""
