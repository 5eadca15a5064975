"""A pipeline file: a model, with the steps before and after it as nodes of one graph."""
