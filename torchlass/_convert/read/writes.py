"""Which attributes and variables a forward may assign to while it runs.

A guard is checked before the call, so it cannot vouch for these. They are found by name, in the
instructions of whatever the forward may reach: helpers, methods, children and their hooks.
"""

import dis
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..classes import stock_class
from ..layers import is_layer_or_wrapper
from .source import codes_in

# A pseudo-name that counts as written if the forward may change what a plan assumes of a child: its
# hooks, its adapters or its bias.
CHILDREN = "<children>"

_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_SETTING_BY_NAME = {"setattr", "delattr", "register_buffer", "register_parameter", "add_module"}
# torch's code and that of layers is not searched. These are the functions in it that matter.
_WRITTEN_BY_CALLING = {
    **dict.fromkeys(["train", "eval"], "training"),
    **dict.fromkeys(["register_forward_hook", "register_forward_pre_hook"], CHILDREN),
    **dict.fromkeys(["register_full_backward_hook", "register_full_backward_pre_hook"], CHILDREN),
    **dict.fromkeys(["enable_adapters", "disable_adapter", "set_adapter"], CHILDREN),
    "set_autocast_enabled": CHILDREN,
}


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names that the code mentions, and those that it assigns to."""
    mentioned, written = set[str](), set[str]()
    for part in codes_in(code):
        mentioned.update(part.co_names)
        for step in dis.get_instructions(part):
            is_nonlocal = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if is_nonlocal or step.opname in _STORES:
                written.add(step.argval)
        if not _SETTING_BY_NAME.isdisjoint(part.co_names):
            written.update(value for value in part.co_consts if isinstance(value, str))
    written.update(_WRITTEN_BY_CALLING[name] for name in mentioned & _WRITTEN_BY_CALLING.keys())
    # A launch looks a weight up when it runs, but assumes whether there is a bias.
    if "bias" in written:
        written.add(CHILDREN)
    return frozenset(mentioned), frozenset(written)


def _is_searched(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] not in ("builtins", "torch", "torchlass")


def _function_in(value: Any) -> FunctionType | None:
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, (functools.partial, functools.cached_property)):
        value = value.func
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        value = value.__func__
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    return value if isinstance(value, FunctionType) and _is_searched(value) else None


class Writes:
    """The names found to be written so far. The reader adds each function that it sees called."""

    def __init__(self) -> None:
        self._written, self._mentioned = set[str](), set[str]()
        self._searched: set[object] = set()
        # The methods of the objects in reach, by the names that nothing has mentioned yet.
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)

    def __contains__(self, name: object) -> bool:
        return name in self._written

    def add_module(self, root: nn.Module) -> None:
        self._search(self._called_in(root))

    def add_function(self, function: Any) -> None:
        self._search([function, *self._methods_of(getattr(function, "__self__", None))])

    def _called_in(self, root: nn.Module) -> Iterator[Any]:
        for module in root.modules():
            if module is not root:
                for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
                    yield from (hook, *self._methods_of(getattr(hook, "__self__", hook)))
            if is_layer_or_wrapper(module):
                continue
            yield from self._methods_of(module)
            for name, value in vars(module).items():
                if not isinstance(value, (FunctionType, MethodType, functools.partial)):
                    yield from self._methods_of(value)
                elif name != "forward":
                    yield from self._when_mentioned(name, value)

    def _methods_of(self, owner: object) -> Iterator[Any]:
        """The object's methods that may be called. Others wait until their names are mentioned."""
        kind = owner if isinstance(owner, type) else type(owner)
        if kind in self._searched or issubclass(kind, Tensor):
            return
        self._searched.add(kind)
        stock = stock_class(kind) if issubclass(kind, nn.Module) else kind
        for base in filter(_is_searched, stock.__mro__):
            for name, member in vars(base).items():
                if name in ("forward", "__call__"):
                    yield member
                elif not name.startswith("__"):
                    yield from self._when_mentioned(name, member)

    def _when_mentioned(self, name: str, member: Any) -> Iterator[Any]:
        if name in self._mentioned:
            yield member
        else:
            self._waiting[name].append(member)

    def _search(self, callees: Iterable[Any]) -> None:
        pending = list(callees)
        while pending:
            function = _function_in(pending.pop())
            if function is None or function in self._searched:
                continue
            self._searched.add(function)
            mentioned, written = _names_in(function.__code__)
            self._written |= written
            self._mentioned |= mentioned
            outer = [function.__globals__.get(name) for name in mentioned]
            outer += [c.cell_contents for c in function.__closure__ or () if c != CellType()]
            for value in outer:
                if isinstance(value, ModuleType):
                    pending += [vars(value).get(name) for name in mentioned]
                elif not isinstance(value, type):
                    pending += [value, *self._methods_of(value)]
            for name in mentioned:
                pending += self._waiting.pop(name, ())
