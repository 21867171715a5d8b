"""Weights of 4 or 8 bits, with inputs of 16."""
