"""Extends another library's module once that has been imported, without importing it.

Nothing here may break that import, or ours. An extension that fails is left out, and noted.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]

# For `explain`: each module that could not be extended, and why.
failures: dict[str, str] = {}
_waiting: dict[str, list[Callback]] = {}


class extending:
    """For code that relies on a module's private parts, and that torchlass can do without."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            failures[self._name] = f"{type(error).__name__}: {error}"
        return isinstance(error, Exception)


class _Loader:
    """Wraps the real one, which may serve other modules too."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        self._real.exec_module(module)
        for callback in _waiting.pop(self._spec.name, ()):
            with extending(self._spec.name):
                callback(module)


class _Finder:
    """Asks the finders after it, so that other import hooks still see the module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


sys.meta_path.insert(0, _Finder())


def when_imported(name: str, callback: Callback) -> None:
    if (module := sys.modules.get(name)) is None:
        _waiting.setdefault(name, []).append(callback)
        return
    with extending(name):
        callback(module)
