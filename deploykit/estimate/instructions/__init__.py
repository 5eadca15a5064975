"""What each instruction does, as far as timing cares. It is the same for every core."""
