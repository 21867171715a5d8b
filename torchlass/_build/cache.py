"""Compiles a library on the user's machine, once for all processes."""

import hashlib
import os
import sysconfig
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from .toolkit import find_toolkit, get_include

# A build changes cpp_extension's globals.
_lock = threading.Lock()


class MissingToolkit(RuntimeError):
    pass


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:20]


def cached_library(identity: object, build: Callable[[Path], Path]) -> Path:
    """Calls `build(folder)` unless this identity was built with the same templates and torch."""
    headers = [path.read_bytes() for path in sorted(Path(get_include()).rglob("*.h"))]
    key = digest(repr((identity, torch.__version__)).encode(), *headers)
    # Where torch keeps extensions. Its own function for that is slow to import.
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_extensions").expanduser()
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or default
    library = Path(root, "torchlass", f"{key}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                # A private folder, so that a killed build leaves no lock or half-written library.
                with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                    build(Path(folder)).replace(library)
    return library


def compile_library(name: str, sources: list[Path], folder: Path, **options: Any) -> Path:
    toolkit = find_toolkit()
    if toolkit is None:
        raise MissingToolkit(
            "that needs a CUDA toolkit, but no nvcc was found; put it on PATH or set CUDA_HOME"
        )
    from torch.utils import cpp_extension  # Slow to import.

    with _lock:
        cpp_extension.CUDA_HOME = str(toolkit)
        # pip puts ninja beside the interpreter, which is not on PATH unless a venv is active.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        built = cpp_extension.load(
            name,
            list(map(str, sources)),
            extra_include_paths=[get_include()],
            build_directory=str(folder),
            with_cuda=True,
            is_python_module=False,
            **options,
        )
    return Path(built)
