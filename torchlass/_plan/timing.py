"""Times calls against each other on the GPU, with no host time in the result."""

import abc
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

# Inputs rotate through more memory than L2 holds, as a model's weights do.
ROTATION_BYTES = 200e6
GRAPH_MICROSECONDS = 2000
# At 2 GHz, the GPU then sleeps 1.5 times as long as the host takes to queue a lap.
SLEEP_CLOCKS_PER_HOST_SECOND = 3e9

# A call that is told its number, so that it can rotate over sets of inputs.
Call = Callable[[int], object]
Lap = TypeVar("Lap")


class Stopwatch(abc.ABC, Generic[Lap]):
    """Makes laps of calls, and races them."""

    @abc.abstractmethod
    def lap(self, call: Call, numbers: Sequence[int]) -> Lap: ...

    @abc.abstractmethod
    def _run(self, lap: Lap, start: torch.cuda.Event) -> None:
        """Queues `start` and then the lap."""

    def race(self, laps: Sequence[Lap], settle: int, rounds: int) -> list[float]:
        """Each lap's mean microseconds.

        A GPU at its power limit changes its clock all the time. So the laps run back to back, in
        shuffled order and with no synchronisation, and all see the same conditions.
        """
        shuffler = random.Random(0)
        contestants = range(len(laps))
        order = [i for _ in range(settle + rounds) for i in shuffler.sample(contestants, len(laps))]
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in order]
        for contestant, (start, end) in zip(order, marks, strict=True):
            self._run(laps[contestant], start)
            end.record()
        marks[-1][1].synchronize()

        totals = [0.0] * len(laps)
        for contestant, (start, end) in list(zip(order, marks, strict=True))[settle * len(laps) :]:
            totals[contestant] += start.elapsed_time(end)
        return [1000 * total / rounds for total in totals]


class GraphStopwatch(Stopwatch[torch.cuda.CUDAGraph]):
    """A lap is a CUDA graph. They share one memory pool."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        # A pool lives only while a graph uses it.
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def lap(self, call: Call, numbers: Sequence[int]) -> torch.cuda.CUDAGraph:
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

    def _run(self, lap: torch.cuda.CUDAGraph, start: torch.cuda.Event) -> None:
        start.record()
        lap.replay()


@dataclass
class QueuedLap:
    call: Call
    numbers: Sequence[int]
    host_seconds: float = math.inf


class QueueStopwatch(Stopwatch[QueuedLap]):
    """A lap is queued while the GPU sleeps. This is for users' processes, in which a capture would
    make other threads' random numbers and synchronisations raise."""

    def lap(self, call: Call, numbers: Sequence[int]) -> QueuedLap:
        return QueuedLap(call, numbers)

    def _run(self, lap: QueuedLap, start: torch.cuda.Event) -> None:
        # A lap's first run, which also plans and loads its kernel, only lets the race settle.
        if lap.host_seconds < math.inf:
            torch.cuda._sleep(int(SLEEP_CLOCKS_PER_HOST_SECOND * lap.host_seconds))
        start.record()
        began = time.perf_counter()
        for number in lap.numbers:
            lap.call(number)
        lap.host_seconds = min(lap.host_seconds, time.perf_counter() - began)


def time_calls(
    calls: Sequence[Call], sets: int, *, settle: int = 20, rounds: int = 60
) -> list[float]:
    """Microseconds per call, for contestants that each rotate over `sets` sets of inputs."""
    stopwatch = GraphStopwatch()
    for call in calls:
        call(0)
    trial = stopwatch.race([stopwatch.lap(call, range(sets)) for call in calls], 1, 1)
    counts = [sets * max(1, round(GRAPH_MICROSECONDS / lap)) for lap in trial]
    graphs = [stopwatch.lap(call, range(count)) for call, count in zip(calls, counts, strict=True)]
    return [
        lap / count
        for lap, count in zip(stopwatch.race(graphs, settle, rounds), counts, strict=True)
    ]
