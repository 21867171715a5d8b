"""Moves a model to the kernels, and back."""

from .explanation import explain
from .model import convert, revert
from .quantizing import quantize

__all__ = ["convert", "explain", "quantize", "revert"]
