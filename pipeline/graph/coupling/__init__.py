"""Reads from a graph whether the rows of a batch affect each other. It needs no weights."""
