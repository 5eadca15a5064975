"""Boards that are reached by SSH."""
