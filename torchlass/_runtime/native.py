"""Loads the compiled libraries, or finds out why they cannot be used."""

import ctypes
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.compiler import is_compiling

from .._build.cache import cached_library, compile_library
from .._build.toolkit import BINDING_NAME, CXX_FLAGS, joined_source, source_root, target_flags
from .._spec.families import BUILT_IN, FAMILIES
from . import internals

REINSTALL = "run `pip install --no-build-isolation .` in the torchlass source folder"


def _rebuilt_binding() -> importlib.machinery.ModuleSpec | None:
    """After an upgrade of torch, or pip's build isolation, the installed one is for another."""

    def build(folder: Path) -> Path:
        print(
            f"torchlass: building its binding for torch {torch.__version__}. This happens once, "
            "and takes a minute or two.",
            file=sys.stderr,
        )
        # There is no CUDA source, but without a target torch would ask the GPU for one.
        flags = {"extra_cflags": CXX_FLAGS, "extra_cuda_cflags": target_flags("runtime")}
        source = folder / "binding.cpp"
        source.write_text(joined_source("torch/*.cpp"))
        return compile_library(BINDING_NAME, [source], folder, **flags)

    inputs = sorted([*source_root().glob("torch/*.cpp"), *source_root().glob("*/*.h")])
    identity = sys.implementation.cache_tag, CXX_FLAGS, [path.read_bytes() for path in inputs]
    library = cached_library(identity, build)
    return importlib.util.spec_from_file_location(f"torchlass.{BINDING_NAME}", library)


def _load() -> tuple[Any, str | None]:
    if torch.version.cuda is None:
        return None, "this is a build of torch without CUDA"
    if internals.obstacle:
        return None, internals.obstacle
    kernels = importlib.util.find_spec("torchlass._kernels")
    if kernels is None:
        return None, f"torchlass was installed without kernels; with a CUDA toolkit, {REINSTALL}"
    try:
        # The binding finds the kernel library's symbols among the global ones.
        ctypes.CDLL(kernels.origin, mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        return None, f"the kernels do not load ({error}); {REINSTALL}"
    try:
        spec: Any = importlib.util.find_spec(f"torchlass.{BINDING_NAME}") or _rebuilt_binding()
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module, None
    except Exception as error:
        return None, (
            f"torchlass has no binding that works with torch {torch.__version__}, and building one "
            f"failed: {str(error)[-500:]}\nTo mend it, {REINSTALL}"
        )


binding, unavailable_reason = _load()
architectures: tuple[str, ...] = tuple(binding.architectures().split(",")) if binding else ()


def define_families(names: Iterable[str]) -> None:
    """Tells the binding what the spec says of their tensors."""
    for name in names if binding else ():
        binding.define_family(name, FAMILIES[name])


define_families(BUILT_IN)


def plan_afresh() -> None:
    if binding is not None:
        binding.clear_plans()


def operators() -> Any:
    """The same operators either way: pybind11 is quicker, and torch.ops can be traced."""
    return torch.ops.torchlass if is_compiling() else binding
