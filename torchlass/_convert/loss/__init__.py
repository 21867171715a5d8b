"""Gives a transformers model the fused loss."""
