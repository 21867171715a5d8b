"""Moves a model to the kernels, and back."""

from .model import convert, revert

__all__ = ["convert", "revert"]
