"""What the GPU did during a call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def gpu_events(run: Callable[[], object]) -> list[Any]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = profiler.profiler.kineto_results.events()
    return [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]


def covered(spans: list[tuple[int, int]]) -> int:
    """A kernel may start while the one before it is ending, so their durations overlap."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def gpu_milliseconds(run: Callable[[], object]) -> tuple[float, int]:
    """The time in which some kernel runs, and the number of launches."""
    kernels = [(x.start_ns(), x.start_ns() + x.duration_ns()) for x in gpu_events(run)]
    return covered(kernels) / 1e6, len(kernels)
