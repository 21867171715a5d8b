"""Answers the binding when it meets a problem that is not in its plan cache."""

import functools
from typing import Any, NamedTuple

import torch

from . import _cost_model
from ._candidates import MAX_CLUSTER_SIZE, cluster_splits, refusal, tiling_of
from ._config import Config, parse_config
from ._menu import ALL_MAJORS, DTYPES, TILINGS, HopperTiling, kernel_name
from ._native import binding
from ._problem import Device, Problem


class Caching(NamedTuple):
    prefetch_steps: int = 0
    evict_first: bool = False


class Plan(NamedTuple):
    """A config with the choices that follow from the problem. See gemm::Schedule."""

    config: str
    kernel: str
    needs_aligned_operands: bool
    cluster: tuple[int, int]
    cluster_splits: int
    slices: int
    band: int
    column_bands: bool
    a: Caching
    b: Caching
    dynamic_tiles: bool


@functools.cache
def describe_device(index: int) -> Device:
    properties = torch.cuda.get_device_properties(index)
    sms = properties.multi_processor_count
    is_hopper = (properties.major, properties.minor) == (9, 0)

    def resident(blocks_per_sm: int) -> tuple[int, ...]:
        if not is_hopper:
            return (blocks_per_sm * sms,)
        tiling = next(t for t in TILINGS if t.blocks_per_sm == blocks_per_sm)
        name = kernel_name(tiling, DTYPES[0], ALL_MAJORS[0])
        sizes = range(1, MAX_CLUSTER_SIZE + 1)
        return tuple(binding.resident_clusters(name, index, size) for size in sizes)

    with torch.cuda.device(index):
        return Device(properties.name, is_hopper, sms, (resident(1), resident(2)))


def lower(config: Config, problem: Problem, device: Device) -> Plan:
    tiling = tiling_of(config)
    splits = cluster_splits(config)
    column_bands = problem.n < problem.m
    side = config.tile[column_bands] * config.cluster[column_bands]
    caching = Caching(tiling.stages if isinstance(tiling, HopperTiling) else 0)
    return Plan(
        config=str(config),
        kernel=kernel_name(tiling, problem.dtype, problem.majors),
        needs_aligned_operands=config.schedule != "gather",
        cluster=config.cluster,
        cluster_splits=splits,
        slices=config.split_k // splits,
        band=max(1, 2048 // side),
        column_bands=column_bands,
        a=caching,
        b=caching,
        dynamic_tiles=False,
    )


def plan(device_index: int, fields: tuple[Any, ...], requested: str, required: bool) -> Plan:
    problem, device = Problem(*fields), describe_device(device_index)
    if requested:
        config = parse_config(requested)
        rule = refusal(config, problem, device)
        if rule is None:
            return lower(config, problem, device)
        if required:
            raise ValueError(
                f"torchlass: the config '{requested}' cannot run m={problem.m}, n={problem.n}, "
                f"k={problem.k}: {rule}. torchlass.configs(input, other) lists those that can."
            )
    return lower(_cost_model.choose(problem, device), problem, device)
