"""Casts inside a formula: which only change its rounding, and what dtype its result has."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from ..._runtime.internals import has_kernel_for
from ..assumptions import Assumptions
from ..graph import Value
from ..patterns import assume, cast_of, is_same

# The sources of a value's dtype, which is the widest of them. Each is the name of a tensor, FLOAT
# for float32, or AUTOCAST for float32 under autocast on a GPU.
FLOAT, AUTOCAST = "float32", "autocast"
Sources = frozenset[str]
_WIDENED_BY_AUTOCAST = {"pow", "rsqrt", "square", "layer_norm"}
# Releases of torch differ in this one.
_WIDENED_BY_AUTOCAST |= {"rms_norm"} if has_kernel_for("aten::rms_norm", "AutocastCUDA") else set()


def without_cast(value: Value) -> Value:
    """Looks through casts to float32 and to another tensor's dtype."""
    while (cast := cast_of(value)) and (isinstance(cast[1], Value) or cast[1] is torch.float32):
        value = cast[0]
    return value


def without_own_cast(result: Value, value: Value) -> Value:
    """`without_cast`, but stops at a cast to a tensor's dtype that has other users too.

    Such a value, as the residual stream may be, is an input of the formula of `result`.
    """
    while (source := without_cast(value)) is not value and (cast := cast_of(value)):
        if value is not result and isinstance(cast[1], Value) and len(value.users) > 1:
            return value
        value = cast[0]
    return source


@dataclass
class Typing:
    """Follows dtypes from a formula's named tensors to its result."""

    tensors: Mapping[str, Value]
    seen: Assumptions

    def __post_init__(self) -> None:
        self.is_understood, self._found = True, dict[Value, Sources]()

    def sources_of(self, value: Value) -> Sources:
        """The sources of its dtype. A cast to an unnamed tensor's dtype clears `is_understood`."""
        if value not in self._found:
            self._found[value] = self._follow(value)
        return self._found[value]

    def _follow(self, value: Value) -> Sources:
        for name, tensor in self.tensors.items():
            if is_same(value, tensor):
                return frozenset([name])
        if cast := cast_of(value):
            self.sources_of(cast[0])
            if isinstance(cast[1], Value):
                sources = self.sources_of(cast[1])
                self.is_understood &= bool(sources)
                return sources
            self.is_understood &= cast[1] is torch.float32
            for argument in value.node.inputs[1:] if value.node else ():
                if argument.known:
                    assume(argument.known, self.seen)
            return frozenset([FLOAT])
        node = value.node
        if node is None or value.known or node.op.startswith(".") or node.op == "size":
            return frozenset()
        if node.effect or node.blocks:
            self.is_understood = False
            return frozenset()
        if node.op == "filled":
            of_tensor, *_ = map(self.sources_of, node.inputs)
            return of_tensor
        inputs = node.inputs[:1] if node.op.endswith("_norm") else node.inputs
        sources = frozenset[str]().union(*map(self.sources_of, inputs))
        return sources | {AUTOCAST} if node.op in _WIDENED_BY_AUTOCAST else sources


def widest(sources: Sources, dtypes: Mapping[str, torch.dtype | None]) -> torch.dtype:
    given = {FLOAT: torch.float32, **dtypes}
    return functools.reduce(
        torch.promote_types, filter(None, (given.get(name) for name in sources))
    )
