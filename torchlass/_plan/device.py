"""What the planner knows of a GPU."""

import functools

import torch

from .._runtime.native import architectures, binding
from .._spec.dtypes import DTYPES
from .._spec.families import FAMILIES
from .._spec.problem import Device
from .._spec.tilings import FORWARD, kernel_name
from .candidates import MAX_CLUSTER_SIZE
from .cost_terms import tensor_core_rate

DATA_CENTRE_CAPABILITIES = {(8, 0), (9, 0), (10, 0), (10, 3)}


@functools.cache
def describe_device(index: int) -> Device:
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


_has_a_gpu = functools.cache(torch.cuda.is_available)


def has_every_family(index: int) -> bool:
    """Some are built for 16 bits on Hopper only. The host reference, at index -1, has them all.

    A trace of fake tensors on a host with no GPU keeps to those that run anywhere.
    """
    return index < 0 or (_has_a_gpu() and describe_device(index).is_hopper)


has_every_family._dynamo_marked_constant = True  # type: ignore[attr-defined]
