"""Gives the blocks' calls packed angles, and `Sequences` in the place of their masks."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..._ops.sequences import NotPackableError, Packing, sequences_of
from ..assumptions import Obstacle
from ..registry import Conventions
from .current import ModelCall
from .loop import Call


@functools.cache
def parameters_of(forward: Any) -> dict[str, inspect.Parameter]:
    """A function's parameters after the first, which for a forward is the module."""
    return dict([*inspect.signature(forward).parameters.items()][1:])


def by_name(call: Call) -> dict[str, Any]:
    names = [*parameters_of(call.block._stock_class.forward)][1:]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _checked(call: Call, conventions: Conventions) -> dict[str, Any]:
    """The call's arguments by name. Raises `Obstacle` for one that the plan takes to be None."""
    parameters = parameters_of(call.block._stock_class.forward)
    named = by_name(call)
    for name, value in named.items():
        is_absent = name in parameters and parameters[name].default is None
        if value is not None and is_absent and name not in conventions.given:
            raise Obstacle(f"its blocks are given {name}")
    named.setdefault(conventions.mask, None)
    return named


def _check_shapes(masks: list[Any], angles: list[Any], positions: int) -> None:
    for mask in masks:
        if mask is None:
            continue
        if type(mask) is not Tensor or mask.shape[1:] != (1, positions, positions):
            raise Obstacle("its blocks' mask is not one of these tokens alone")
        if mask.requires_grad or not (mask.dtype is torch.bool or mask.is_floating_point()):
            raise Obstacle("its blocks' mask is learned, or of integers")
    for pair in angles:
        if type(pair) is not tuple or any(x.dim() != 3 or x.size(1) != positions for x in pair):
            raise Obstacle("its angles are not one row for each position")
        if any(x.requires_grad for x in pair):
            raise Obstacle("its angles are learned")


def packed_calls(hidden: Tensor, calls: list[Call], model: ModelCall) -> tuple[Packing, list[Call]]:
    conventions, models = model.conventions, model.outwards()
    arguments = [_checked(call, conventions) for call in calls]
    # Blocks share their arguments, so each is looked at once.
    distinct = {(name, id(x)): x for named in arguments for name, x in named.items()}
    for (name, _), value in distinct.items():
        conventions.check_argument(model.model, name, value)
    masks = {key: x for key, x in distinct.items() if key[0] == conventions.mask}
    angles = {
        key: x for key, x in distinct.items() if key[0] == conventions.angles and x is not None
    }
    _check_shapes([*masks.values()], [*angles.values()], hidden.size(1))

    needed = None
    if any(mask is not None for mask in masks.values()) or any(x.defers_logits for x in models):
        marks = [mark for each in models if (mark := each.loss(hidden)) is not None]
        needed = functools.reduce(torch.logical_or, marks) if marks else None
    try:
        sequences = sequences_of([*masks.values()], hidden, needed)
    except NotPackableError as error:
        raise Obstacle(str(error)) from None
    packing = sequences[0].packing
    swaps: dict[Any, Any] = dict(zip(masks, sequences, strict=True))
    swaps |= {key: tuple(map(packing.pack, pair)) for key, pair in angles.items()}
    packed = [
        {name: swaps.get((name, id(x)), x) for name, x in named.items()} for named in arguments
    ]
    return packing, [Call(call.block, (), named) for call, named in zip(calls, packed, strict=True)]
