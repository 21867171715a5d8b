"""Reads a forward's source into a graph."""
