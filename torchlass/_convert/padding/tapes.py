"""Runs a function once in Python, and then from a tape for all the values that are like its own.

Blocks that share a plan launch the same kernels on other weights. A tape (`csrc/torch/tape.h`) is
the list of those operators, which C++ runs without Python or autograd between them.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._runtime import record
from ..._runtime.internals import count_function_modes, innermost_saving_hooks
from ..._runtime.native import binding

Results = list[Any]
_LITERALS = frozenset({type(None), bool, int, float, str, bytes})
_TENSORS = Tensor, nn.Parameter


class Inputs(NamedTuple):
    """All that a function reads. Inputs with equal keys differ only in their tensors' values."""

    tensors: list[Tensor]
    # None if no tape can take them.
    key: tuple[Any, ...] | None
    # The key has the ids of these objects, so they must live as long as it does.
    others: list[Any]

    def joined(self, *values: Any) -> "Inputs":
        """These inputs, and the given values too."""
        if self.key is None:
            return self
        tensors, others, key = [*self.tensors], [*self.others], [*self.key]
        _flatten(values, tensors, others, key)
        layouts = binding.layouts(tensors)
        return Inputs(tensors, layouts and (layouts, *key), others)


def _flatten(values: Iterable[Any], tensors: list[Any], others: list[Any], key: list[Any]) -> None:
    for value in values:
        kind = type(value)
        if kind in _TENSORS:
            tensors.append(value)
            key.append(Tensor)
        elif kind in _LITERALS:
            key.append(value)
        elif isinstance(value, tuple):
            key.append(kind)
            _flatten(value, tensors, others, key)
            key.append(...)
        else:
            others.append(value)
            key.append((id(value),))


def is_watched() -> bool:
    """Whether `record`, a function mode or a saved-tensor hook would miss a replay's calls."""
    return bool(record.active or count_function_modes() or innermost_saving_hooks(True))


def inputs_of(*values: Any) -> Inputs:
    return Inputs([], (), []).joined(*values)


class Tapes:
    """The tapes of blocks that are alike. They last for one call of a stack and its backward."""

    def __init__(self, give_up: Callable[[], None] | None) -> None:
        """It calls `give_up` if a function cannot be recorded. Without one, it only runs them."""
        self._give_up = give_up
        self._tapes: dict[Any, tuple[Any, Any]] = {}

    @property
    def are_usable(self) -> bool:
        return self._give_up is not None and not is_watched()

    def replay(self, inputs: Inputs) -> Results | None:
        found = self._tapes.get(inputs.key)
        return found[0].replay(inputs.tensors) if found and not is_watched() else None

    def record(
        self, inputs: Inputs, function: Callable[[], Results], keeps: bool = False
    ) -> Results:
        """Runs the function, and records a tape if it can.

        With `keeps`, the memory that the function has left alive is returned after its results.
        """
        if inputs.key is None or self._give_up is None or is_watched():
            return function()
        recorded: tuple[Results, Any] = binding.record_tape(function, inputs.tensors, keeps)
        results, tape = recorded
        if isinstance(tape, str):
            self._give_up()
            self._give_up = None
        else:
            self._tapes[inputs.key] = tape, inputs.others
        return results

    def run(self, inputs: Inputs, function: Callable[[], Results]) -> Results:
        return self.replay(inputs) or self.record(inputs, function)
