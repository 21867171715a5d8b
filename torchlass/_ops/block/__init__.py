"""The pieces of a transformer block."""
