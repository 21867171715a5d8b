"""Moves a model to the kernels, and back."""

from .explanation import explain
from .model import convert, revert

__all__ = ["convert", "explain", "revert"]
