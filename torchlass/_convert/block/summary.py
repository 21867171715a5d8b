"""What a rewritten module is, as its parent sees it."""

from dataclasses import dataclass, field
from typing import Any

from ..guards import Report, is_idle
from ..layers import layer_obstacle, obstacle_among
from .attention import LastLayer
from .openings import Opening


@dataclass(frozen=True)
class Block:
    steps: tuple[Any, ...]
    leftovers: tuple[tuple[str, str], ...]
    # The rewritten methods, by name. They follow from the stock ones and the steps.
    methods: dict[str, Any] = field(compare=False)
    originals: tuple[Any, ...]

    input_name: str | None
    # The children that get its input. None if anything else sees more of that than its shape.
    readers: tuple[str, ...] | None
    opening: Opening | None
    # The layer that can add a residual to the result, or to its first item if it is a tuple.
    last: LastLayer | None
    returns_tuple: bool
    # Whether it is `forward(hidden, residual)`, and so can finish an MLP that a sibling began.
    is_closing: bool
    # Whether its forward may be run again in backward, when its parent's stream is gone.
    is_checkpointed: bool

    def only_projects(self, module: Any) -> bool:
        readers = [getattr(module, name, None) for name in self.readers or ()]
        return self.readers is not None and all(
            r is None or layer_obstacle(r) is None for r in readers
        )

    def sum_obstacle(self, module: Any) -> str | None:
        """Why it cannot add a residual."""
        if self.is_checkpointed:
            return "that may be checkpointed by itself"
        if self.last is None:
            return "that ends in no layer"
        busy = [name for name in self.last.later if not is_idle(getattr(module, name))]
        return f"{busy[0]} comes between" if busy else obstacle_among(module, [self.last.name])

    def report(self, module: Any) -> Report:
        for step in self.steps:
            yield from step.report(module)
        yield from self.leftovers
