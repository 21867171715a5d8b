"""Runs a function once a module has been imported, without importing it."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class _Watcher:
    def __init__(self, name: str) -> None:
        self._name = name
        self.callbacks: list[Callable[[ModuleType], None]] = []

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self._name else None
        if spec is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            del _watchers[name]
            for callback in self.callbacks:
                callback(module)

        loader.exec_module = execute_and_call_back
        return spec


# Only the first finder that answers is asked, so a module has one.
_watchers: dict[str, _Watcher] = {}


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if name not in _watchers:
        _watchers[name] = _Watcher(name)
        sys.meta_path.insert(0, _watchers[name])
    _watchers[name].callbacks.append(callback)
