"""What the planner knows of a GPU."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from .._runtime.native import architectures, binding
from .._spec.dtypes import DTYPES
from .._spec.families import FAMILIES
from .._spec.problem import Device
from .._spec.tilings import FORWARD, kernel_name
from .candidates import MAX_CLUSTER_SIZE
from .cost_terms import tensor_core_rate

DATA_CENTRE_CAPABILITIES = {(8, 0), (9, 0), (10, 0), (10, 3)}
# Of an SM, on any card that has kernels.
LEAST_SHARED_BYTES = 100 * 1024
# It takes the same ways as Hopper, so that those are tested without a GPU.
_HOST_REFERENCE = Device("the host reference", True, 1, ((1,), (2,)))
# A trace that is made without a GPU keeps to what runs on all of them.
_ANY_GPU = Device("any GPU", False, 1, ((1,), (2,)), sm_shared_bytes=LEAST_SHARED_BYTES)

_stand_in: Device | None = None


@functools.cache
def _present_device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    sms = properties.multi_processor_count
    capability = properties.major, properties.minor
    is_hopper = capability == (9, 0) and "90" in architectures

    def resident(blocks_per_sm: int) -> tuple[int, ...]:
        if not is_hopper:
            return (blocks_per_sm * sms,)
        tiling = next(t for t in FAMILIES["linear"].tilings if t.blocks_per_sm == blocks_per_sm)
        name = kernel_name("linear", tiling, DTYPES[0], FORWARD)
        sizes = range(1, MAX_CLUSTER_SIZE + 1)
        return tuple(binding.resident_clusters(name, index, size) for size in sizes)

    with torch.cuda.device(index):
        return Device(
            properties.name,
            is_hopper,
            sms,
            (resident(1), resident(2)),
            capability in DATA_CENTRE_CAPABILITIES,
            tensor_core_rate(properties.name),
            properties.shared_memory_per_multiprocessor,
            capability,
        )


def describe_device(index: int) -> Device:
    return _stand_in or _present_device(index)


@contextlib.contextmanager
def described_as(card: Device) -> Iterator[None]:
    """Every device gets the plans and launches of `card`, which tests one that is not at hand.

    The GPU that runs them needs at least as much shared memory.
    """

    def switch(to: Device | None) -> None:
        global _stand_in
        _stand_in = to
        binding.set_stand_in(to and binding.Card(to.capability[0], to.sms, to.sm_shared_bytes))
        binding.clear_plans()

    outer = _stand_in
    switch(card)
    try:
        yield
    finally:
        switch(outer)


has_a_gpu = functools.cache(torch.cuda.is_available)


def _device_at(index: int) -> Device:
    """The host reference is at index -1. Without a GPU, any other tensor is fake."""
    if index >= 0 and has_a_gpu():
        return describe_device(index)
    return _stand_in or (_HOST_REFERENCE if index < 0 else _ANY_GPU)


def has_fp8_gemms(index: int) -> bool:
    return _device_at(index).is_hopper


def sm_shared_bytes(index: int) -> int:
    return _device_at(index).sm_shared_bytes


has_fp8_gemms._dynamo_marked_constant = True  # type: ignore[attr-defined]
sm_shared_bytes._dynamo_marked_constant = True  # type: ignore[attr-defined]
