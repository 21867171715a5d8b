"""Loads the compiled libraries, or finds out why they cannot be used."""

import ctypes
import importlib
import importlib.util
from typing import Any

import torch

REINSTALL = "run `pip install --no-build-isolation .` in the torchlass source folder"


def _load() -> tuple[Any, str | None]:
    if torch.version.cuda is None:
        return None, "this is a build of torch without CUDA"
    kernels = importlib.util.find_spec("torchlass._kernels")
    if kernels is None:
        return None, f"torchlass was installed without kernels; with a CUDA toolkit, {REINSTALL}"
    try:
        # The binding finds the kernel library's symbols among the global ones.
        ctypes.CDLL(kernels.origin, mode=ctypes.RTLD_GLOBAL)
        return importlib.import_module("torchlass._C"), None
    except (ImportError, OSError) as error:
        return (
            None,
            f"the kernels do not load under torch {torch.__version__} ({error}); {REINSTALL}",
        )


binding, unavailable_reason = _load()


def operators() -> Any:
    """The same operators either way: pybind11 is quicker, and torch.ops can be traced."""
    return torch.ops.torchlass if torch.compiler.is_compiling() else binding
