"""The choice of a config for each launch."""
