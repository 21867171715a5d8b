"""Process-wide switches."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass


@dataclass
class Flags:
    strict: bool = False


current = Flags()


def set_flags(*, strict: bool | None = None) -> None:
    """Sets flags for all threads. One that is left out keeps its value.

    Args:
        strict: Raise an error where a call would otherwise go to torch's own op.
    """
    if strict is not None:
        current.strict = strict


@contextlib.contextmanager
def flags(*, strict: bool | None = None) -> Iterator[None]:
    """Like `set_flags`, until the block ends."""
    previous = asdict(current)
    set_flags(strict=strict)
    try:
        yield
    finally:
        set_flags(**previous)
