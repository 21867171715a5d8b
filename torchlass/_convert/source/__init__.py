"""Reads what a function computes from its source."""
