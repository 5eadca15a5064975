"""What a model should give, by code that shares nothing with the compiler."""
