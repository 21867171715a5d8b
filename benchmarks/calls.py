"""Every public function beside torch's formula, in each way that it can be called.

python -m benchmarks.calls [--ways WAY ...] [--seed N] [NAME ...]

Each function has a process of its own. They all compile at once, and then take turns on the GPU.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torchlass
from torchlass._plan.timing import time_calls

from .functions import FUNCTIONS, Pair, Size
from .host_time import microseconds
from .model_zoo import DEVICE
from .options import parse_with_names

WAYS = [way + suffix for way in ("eager", "compiled", "graph") for suffix in ("", "_backward")]
LAP_MICROSECONDS, ROUNDS, WORST = 4000, 7, 12
# In norm. Both sides round to bfloat16, in different places.
MOST_DIFFERENCE = 0.03
Call = Callable[[], list[Tensor]]


class Row(NamedTuple):
    name: str
    size: Size
    way: str

    def __str__(self) -> str:
        return f"{self.name:22}{' x '.join(map(str, self.size)):22}{self.way:19}"


def draw_sizes(seed: int, tiny: bool) -> list[Size]:
    """A small one and a large one. They are drawn, so that no kernel was tuned for them."""
    if tiny:
        return [Size(5, 128, 64)]
    draw = random.Random(seed).randrange
    return [
        Size(draw(1, 33), draw(1024, 3072, 64), draw(384, 1024, 64)),
        Size(draw(3000, 8000), draw(4096, 9216, 64), draw(1536, 3584, 64)),
    ]


@functools.cache
def pair_of(name: str, size: Size) -> Pair:
    torch.manual_seed(0)
    return FUNCTIONS[name](size)


def call_of(function: Callable[..., Any], arguments: list[Tensor], way: str) -> Call | None:
    """It returns the outputs, or with backward the gradients. None if there are none to take."""
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    leaves = [tensor for tensor in (*arguments, *parameters) if tensor.requires_grad]
    if way.startswith("compiled"):
        # Without a GPU only this script is on trial, and Inductor would take minutes.
        backend = "inductor" if DEVICE == "cuda" else "aot_eager"
        function = torch.compile(function, dynamic=False, fullgraph=True, backend=backend)

    def forward() -> list[Tensor]:
        outputs = function(*arguments)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    if not way.endswith("backward"):
        return forward
    if not leaves:
        return None
    torch.manual_seed(0)
    grads = [torch.randn(y.shape, device=y.device, dtype=y.dtype) for y in forward()]
    return lambda: torch.autograd.grad(forward(), leaves, grads)


@functools.cache
def checked_calls(row: Row) -> list[Call]:
    """torch's and torchlass's, which have both run once. Empty if the row does not exist."""
    theirs, ours, arguments = pair_of(row.name, row.size)
    calls = [call for side in (theirs, ours) if (call := call_of(side, arguments, row.way))]
    for expected, found in zip(*(call() for call in calls), strict=True):
        if not (found.float() - expected).norm() <= MOST_DIFFERENCE * expected.float().norm():
            raise AssertionError("torchlass disagrees with the formula, so it was not timed")
    return calls


def start_process() -> None:
    torchlass.set_flags(strict=DEVICE == "cuda")
    # Modules of both sides may share one frame of the compiler's, in every size and grad mode.
    torch._dynamo.config.recompile_limit = 32


def attempt(stage: Callable[[Row], Any], row: Row) -> Any:
    """An error comes back as text, since not all of the compiler's can be pickled."""
    try:
        with torch.set_grad_enabled(row.way.endswith("backward")):
            return stage(row)
    except Exception as error:
        return f"{error!r:.300}"
    finally:
        # The processes share the GPU's memory.
        torch.cuda.empty_cache()


def prepare(row: Row) -> None:
    checked_calls(row)


def measure(row: Row) -> list[float]:
    """Microseconds a call, for torch and for torchlass."""
    if not (calls := checked_calls(row)):
        return []
    if row.way.startswith("graph"):
        return time_calls(
            [lambda _, call=call: call() for call in calls], 1, settle=3, rounds=ROUNDS
        )
    slower = max(microseconds(*calls, count=2, rounds=1, waits=True))
    count = max(3, round(LAP_MICROSECONDS / slower))
    return microseconds(*calls, count=count, rounds=ROUNDS, waits=True)


def race(rows: list[Row]) -> Iterator[tuple[Row, list[float] | str]]:
    """Each row's times, or its error. Nothing is timed while any process still compiles."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, context, start_process))
            for name in {row.name for row in rows}
        }
        preparing = [pools[row.name].submit(attempt, prepare, row) for row in rows]
        wait(preparing)
        for row, job in zip(rows, preparing, strict=True):
            try:
                result = job.result() or pools[row.name].submit(attempt, measure, row).result()
            except BrokenExecutor:
                result = "its process died"
            yield row, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    parser.add_argument("--processes", type=int, default=len(FUNCTIONS), help="at most, at once")
    options = parse_with_names(parser, "function", FUNCTIONS)
    if options.processes < 1:
        parser.error("--processes must be at least 1")
    names, ways, sizes = options.names, options.ways, draw_sizes(options.seed, options.tiny)
    if DEVICE != "cuda":
        # Neither a graph nor an Epilogue runs without a GPU.
        names = [name for name in names if name != "Epilogue"]
        ways = [way for way in ways if not way.startswith("graph")]
    # Otherwise each process would start a compiler for every core.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    print(f"{'':22}{'tokens x hidden x in':41}{'torch us':>10}{'ours':>10}{'ratio':>7}", flush=True)
    lines, failures = [], 0
    for first in range(0, len(names), options.processes):
        some = names[first : first + options.processes]
        for row, result in race([Row(*parts) for parts in itertools.product(some, sizes, ways)]):
            if isinstance(result, str):
                failures += 1
                print(f"{row}{result}", flush=True)
            elif result:
                theirs, ours = result
                lines.append(
                    (theirs / ours, f"{row}{theirs:10.1f}{ours:10.1f}{theirs / ours:7.2f}")
                )
                print(lines[-1][1], flush=True)
    print("\nThe lowest ratios:", *(line for _, line in sorted(lines)[:WORST]), sep="\n")
    if failures:
        raise SystemExit(f"{failures} rows failed")


if __name__ == "__main__":
    main()
