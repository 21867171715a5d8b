"""Grouped GEMMs, and the expert layer that is made of them."""
