"""Times calls against each other on the GPU, with no host time in the result."""

import itertools
import random
from collections.abc import Callable, Iterable, Sequence

import torch

# Inputs rotate through more memory than L2 holds, as a model's weights do.
ROTATION_BYTES = 200e6
GRAPH_MICROSECONDS = 2000

# A call that is told its number, so that it can rotate over sets of inputs.
Call = Callable[[int], object]


class Stopwatch:
    """Captures calls in CUDA graphs, which share one memory pool, and races the graphs."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lives only while a graph uses it.
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def capture(self, call: Call, numbers: Iterable[int]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for number in numbers:
                    call(number)
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        return graph

    def race(self, graphs: Sequence[torch.cuda.CUDAGraph], settle: int, rounds: int) -> list[float]:
        """Each graph's mean microseconds.

        A GPU at its power limit changes its clock all the time. So the graphs run back to back, in
        shuffled order and with no synchronisation, and all see the same conditions.
        """
        shuffler = random.Random(0)
        contestants = range(len(graphs))
        order = [
            i for _ in range(settle + rounds) for i in shuffler.sample(contestants, len(graphs))
        ]
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
        marks[0].record()
        for contestant, mark in zip(order, marks[1:], strict=True):
            graphs[contestant].replay()
            mark.record()
        marks[-1].synchronize()

        totals = [0.0] * len(graphs)
        laps = zip(order, itertools.pairwise(marks), strict=True)
        for contestant, (start, end) in itertools.islice(laps, settle * len(graphs), None):
            totals[contestant] += start.elapsed_time(end)
        return [1000 * total / rounds for total in totals]


def time_calls(
    calls: Sequence[Call], sets: int, *, settle: int = 20, rounds: int = 60
) -> list[float]:
    """Microseconds per call, for contestants that each rotate over `sets` sets of inputs."""
    stopwatch = Stopwatch()
    for call in calls:
        call(0)
    trial = stopwatch.race([stopwatch.capture(call, range(sets)) for call in calls], 1, 1)
    counts = [sets * max(1, round(GRAPH_MICROSECONDS / lap)) for lap in trial]
    graphs = [
        stopwatch.capture(call, range(count)) for call, count in zip(calls, counts, strict=True)
    ]
    return [
        lap / count
        for lap, count in zip(stopwatch.race(graphs, settle, rounds), counts, strict=True)
    ]
