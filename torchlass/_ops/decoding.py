"""Attention of each row's one new token, on a cache that it is appended to.

A captured step must not depend on lengths that only the host knows. So the model is given opaque
stand-ins for its cache's tensors and its masks, and any code that looks into one raises.
"""

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .block.nodes import autocast_dtype
from .block.rope import Rotation

_NO_ROTATION = None, None, None, None, 0.0, 0.0, False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # While this is true, attention is given an `Unrotated`, and does that work itself.
        self.is_decoding = False


this_thread = _ThreadState()


@dataclass(frozen=True)
class History:
    """What all layers know of the batch. Positions count padding too."""

    # The new token's position, in int32.
    position: Tensor
    # Whether each position is a token rather than padding, and where each row's first token is.
    mask: Tensor
    starts: Tensor
    # The kernel's scratch, one for each row and head. They are zero between launches.
    counters: Tensor

    @staticmethod
    def of(mask: Tensor, room: int, heads: int) -> "History":
        """`mask` ends with the new token. `room` counts that token and those that may follow."""
        (batch, length), device = mask.shape, mask.device
        whole = torch.ones(batch, length - 1 + room, dtype=torch.bool, device=device)
        whole[:, :length] = mask != 0
        return History(
            torch.full((), length - 1, dtype=torch.int32, device=device),
            whole,
            whole.view(torch.uint8).argmax(1).int(),
            torch.zeros(batch * heads, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True)
class Slots:
    """One layer's cache, as `[batch, heads, slots, width]`."""

    keys: Tensor
    values: Tensor
    first_position: int


@dataclass(frozen=True)
class Unrotated:
    """Queries or keys, whose norm and rotation are still to come."""

    heads: Tensor
    rotation: Rotation


@dataclass(frozen=True)
class Appended:
    """A layer's keys or its values, and the new token's, which are not yet among them."""

    slots: Slots
    new: Tensor | Unrotated


class Visible(Tensor):
    """A mask. It passes for a tensor of four dimensions, as one that a caller has made would."""

    history: History
    # How many positions a token sees, its own included. Zero is no limit.
    window: int

    @staticmethod
    def of(history: History, window: int) -> "Visible":
        mask = torch.empty(0).as_subclass(Visible)
        mask.history, mask.window = history, window
        return mask

    shape: Any = (object(),) * 4
    ndim = 4

    def dim(self) -> int:
        return self.ndim

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise TypeError(f"{func.__name__} reads the attention mask")


def heads_of(given: Tensor | Unrotated) -> Tensor:
    return given.heads if isinstance(given, Unrotated) else given


def attend(
    query: Tensor | Unrotated,
    key: Appended,
    value: Appended,
    mask: Visible,
    scale: float,
    cap: float,
) -> Tensor:
    """From `[batch, heads, 1, width]` to `[batch, 1, heads, width]`. A cap of 0 is none."""
    rotation, key_rotation = (getattr(each, "rotation", None) for each in (query, key.new))
    if key.slots is not value.slots or rotation is not key_rotation:
        raise TypeError("its queries, keys and values do not belong together")
    query, slots, history = heads_of(query), key.slots, mask.history
    dtype = autocast_dtype(query) or (rotation.dtype if rotation else query.dtype)
    output: Tensor = torch.ops.torchlass.attend.default(
        *(query, heads_of(key.new), value.new),
        *(slots.keys, slots.values, slots.first_position),
        *(history.position, history.mask, history.starts, history.counters),
        *(mask.window, scale, cap),
        *(rotation[:-1] if rotation else _NO_ROTATION),
        dtype,
    )
    return output
