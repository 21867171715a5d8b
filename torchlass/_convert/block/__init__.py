"""Fuses the steps of a transformer block inside its own forward."""
