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


current = Flags()


def config_prefix() -> str:
    return INVARIANT if current.batch_invariant else ""


def set_flags(*, batch_invariant: bool | None = None, strict: bool | None = None) -> None:
    """Sets flags for all threads. One that is left out keeps its value.

    Args:
        batch_invariant: Give each row of an output, and of an input's gradient, the same bits
            whatever the other rows are. Backward keeps the value that its forward saw.
        strict: Raise an error where a call would otherwise go to torch's own op.
    """
    if batch_invariant is not None:
        current.batch_invariant = batch_invariant
    if strict is not None:
        current.strict = strict


@contextlib.contextmanager
def flags(*, batch_invariant: bool | None = None, strict: bool | None = None) -> Iterator[None]:
    """Like `set_flags`, until the block ends."""
    previous = asdict(current)
    set_flags(batch_invariant=batch_invariant, strict=strict)
    try:
        yield
    finally:
        set_flags(**previous)
