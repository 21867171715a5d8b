"""Process-wide switches."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass

# The operators' config argument starts with this under `batch_invariant`.
INVARIANT = "invariant "


@dataclass
class Flags:
    batch_invariant: bool = False
    strict: bool = False
    graphs: bool = True


current = Flags()


def config_prefix() -> str:
    return INVARIANT if current.batch_invariant else ""


def set_flags(
    *, batch_invariant: bool | None = None, strict: bool | None = None, graphs: bool | None = None
) -> None:
    """Sets flags for all threads. One that is left out keeps its value.

    Args:
        batch_invariant: Give each row of an output, and of an input's gradient, the same bits
            whatever the other rows are. Backward keeps the value that its forward saw.
        strict: Raise an error where a call would otherwise go to torch's own op.
        graphs: Let a converted model's `generate` capture its decoding step in a CUDA graph.
    """
    if batch_invariant is not None:
        current.batch_invariant = batch_invariant
    if strict is not None:
        current.strict = strict
    if graphs is not None:
        current.graphs = graphs


@contextlib.contextmanager
def flags(
    *, batch_invariant: bool | None = None, strict: bool | None = None, graphs: bool | None = None
) -> Iterator[None]:
    """Like `set_flags`, until the block ends."""
    previous = asdict(current)
    set_flags(batch_invariant=batch_invariant, strict=strict, graphs=graphs)
    try:
        yield
    finally:
        set_flags(**previous)
