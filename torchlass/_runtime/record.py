"""A log of which kernel, or which fallback, ran each GEMM."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .._spec.config import Config, parse_config
from .._spec.families import FAMILIES
from .._spec.problem import Problem
from .native import binding


@dataclass(frozen=True, kw_only=True)
class Call:
    """One GEMM. It has a `config` if torchlass ran it, and a `fallback` reason if torch did."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    config: Config | None = None
    fallback: str | None = None


class Calls(list[Call]):
    def __str__(self) -> str:
        rows = [("batch", "m", "n", "k", "dtype", "ran on")]
        for call in self:
            ran_on = str(call.config or f"torch: {call.fallback}")
            rows.append(
                (str(call.batch), str(call.m), str(call.n), str(call.k), call.dtype, ran_on)
            )
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        return "\n".join("  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows)


active: dict[int, Calls] = {}
_paused_threads: set[int] = set()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Keeps this thread's GEMMs out of the log."""
    _paused_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _paused_threads.remove(threading.get_ident())


def note(call: Call) -> None:
    if threading.get_ident() not in _paused_threads:
        for calls in list(active.values()):
            calls.append(call)


def note_kernel(fields: tuple[Any, ...], config: str) -> None:
    p = Problem(*fields)
    dtype = p.dtype if FAMILIES[p.family].scale_rows is None else "float8"
    note(Call(batch=p.batch, m=p.m, n=p.n, k=p.k, dtype=dtype, config=parse_config(config)))


def _tell_binding() -> None:
    if binding is not None:
        binding.set_recording(bool(active))


@contextlib.contextmanager
def record() -> Iterator[Calls]:
    """Lists the GEMMs of all threads, backward's too, until the block ends. Prints as a table."""
    calls = Calls()
    active[id(calls)] = calls
    _tell_binding()
    try:
        yield calls
    finally:
        del active[id(calls)]
        _tell_binding()
