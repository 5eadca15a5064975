"""From a model's file to the graph that the compiler reads."""
