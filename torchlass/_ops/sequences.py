"""A padded batch as one row of its real tokens, and attention over the sequences in that row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._plan.device import sm_shared_bytes

# How far a token sees to its left and to its right.
Window = tuple[int, int]
UNLIMITED = -1
_MOST_HEAD_WIDTH = 256


@dataclass(frozen=True)
class Packing:
    """Where the real tokens are in a batch of `shape`."""

    shape: tuple[int, int]
    # Their indices in the flattened batch.
    places: Tensor
    # How many positions were marked as needed, if there were marks.
    needed: int | None = None

    def pack(self, padded: Tensor) -> Tensor:
        """`[batch or 1, positions, ...]` becomes `[1, tokens, ...]`, in new memory."""
        rows = padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.places.to(rows.device)).unsqueeze(0)

    def unpack(self, packed: Tensor) -> Tensor:
        """The inverse of `pack`, with zeros for the padding."""
        rows = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[2:])
        rows.index_copy_(0, self.places.to(rows.device), packed.squeeze(0))
        return rows.view(*self.shape, *rows.shape[1:])

    def cleared(self, padded: Tensor) -> Tensor:
        """Zeroes the padding of `[batch, positions, features]`. Any other shape is left alone."""
        if padded.dim() != 3 or padded.shape[:2] != self.shape:
            return padded
        is_padding = padded.new_ones(self.shape[0] * self.shape[1], dtype=torch.bool)
        is_padding.index_fill_(0, self.places.to(padded.device), False)
        return padded.masked_fill(is_padding.view(*self.shape, 1), 0)


class Sequences(NamedTuple):
    """What an attention mask says of the packed tokens."""

    packing: Packing
    lengths: tuple[int, ...]
    # Their running sum from 0, in int32.
    bounds: Tensor
    # None if there was no mask, which leaves it to the attention whether it is causal.
    window: Window | None


def _reach(mask: Tensor) -> list[Tensor]:
    """For each query: whether it is real, its first and last key, and whether it sees exactly the
    real keys between those."""
    if mask.is_floating_point():
        # It is added to the scores. A value other than 0, the dtype's lowest or -inf is a bias.
        is_seen = mask == 0
        *reach, is_exact = _reach(is_seen)
        return [*reach, is_exact & (is_seen | (mask <= torch.finfo(mask.dtype).min)).all(-1)]
    keys, flags = torch.arange(mask.size(-1), device=mask.device), mask.view(torch.uint8)
    real, first, last = mask.diagonal(0, 1, 2), flags.argmax(-1), flags.flip(-1).argmax(-1)
    last = len(keys) - 1 - last
    between = keys >= first.unsqueeze(-1)
    between &= keys <= last.unsqueeze(-1)
    between &= real.unsqueeze(1)
    return [real, first, last, between.eq_(mask).all(-1)]


def _bands(reach: np.ndarray) -> tuple[np.ndarray, Window] | None:
    """The sequences' lengths and their one window, if the mask is no more than that."""
    real = reach[0].astype(bool)
    if not reach[3][real].all():
        return None
    order = real.cumsum().reshape(real.shape) - 1
    low, high = (np.take_along_axis(order, ends, 1)[real] for ends in reach[1:3])
    index = np.arange(len(low))
    starts = np.flatnonzero((low == index) & (np.append(-1, high[:-1]) < index))
    lengths = np.diff(starts, append=len(index))
    left, right = int((index - low).max()), int((high - index).max())
    first, last = starts.repeat(lengths), (starts + lengths - 1).repeat(lengths)
    if (low != np.maximum(first, index - left)).any():
        return None
    if (high != np.minimum(last, index + right)).any():
        return None
    widest = lengths.max() - 1
    return lengths, (
        UNLIMITED if left == widest else left,
        UNLIMITED if 0 < right == widest else right,
    )


class NotPackableError(ValueError):
    """Its message is a clause that `explain` prints after the word "as"."""


def sequences_of(
    masks: Sequence[Tensor | None], hidden: Tensor, needed: Tensor | None
) -> list[Sequences]:
    """Reads each `[batch, 1, positions, positions]` mask. It waits for the device once.

    A mask is boolean, or is added to the scores. `needed` marks the positions that must not be
    skipped.
    """
    shape, device = (hidden.size(0), hidden.size(1)), hidden.device
    given = [mask.squeeze(1).expand(shape[0], -1, -1) for mask in masks if mask is not None]
    planes = [plane for mask in given for plane in _reach(mask)]
    planes += [] if needed is None else [needed]
    on_host: np.ndarray = torch.stack(planes).cpu().numpy() if planes else np.empty(0)
    reaches = [on_host[4 * i : 4 * i + 4] for i in range(len(given))]
    real = np.ones(shape, bool) if len(given) < len(masks) else reaches[0][0].astype(bool)
    if any((reach[0] != real).any() for reach in reaches) or not real.any():
        raise NotPackableError("its masks disagree about the padding, or leave no token")
    if needed is not None and on_host[-1][~real].any():
        raise NotPackableError("a padded position counts in the loss, or is pooled")
    count = None if needed is None else int(on_host[-1].sum())

    def on_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    packing, found = Packing(shape, on_device(np.flatnonzero(real)), count), []
    for mask in masks:
        bands = (np.full(shape[0], shape[1]), None) if mask is None else _bands(reaches.pop(0))
        if bands is None:
            raise NotPackableError("its mask is more than sequences with a window")
        bounds = on_device(np.append(0, bands[0].cumsum()).astype(np.int32))
        found.append(Sequences(packing, tuple(bands[0].tolist()), bounds, bands[1]))
    return found


def _one_at_a_time(
    heads: Sequence[Tensor],
    lengths: Sequence[int],
    window: Window,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """For the host, and for heads that the variable-length kernel does not take."""
    outputs = []
    for length, *own in zip(lengths, *(x.split(lengths, 2) for x in heads), strict=True):
        left, right = (length if side == UNLIMITED else side for side in window)
        band = own[0].new_ones(length, length, dtype=torch.bool).tril_(right).triu_(-left)
        query, key, value = own
        outputs.append(
            F.scaled_dot_product_attention(
                query, key, value, band, dropout, scale=scale, enable_gqa=True
            )
        )
    return torch.cat([output.transpose(1, 2) for output in outputs], 1)


def has_flash_kernel(width: int, dropout: float, index: int) -> bool:
    """With 100 KB of shared memory, torch has no backward for most heads wider than 192.

    Forward keeps to the same rule, so that a recomputation drops the same scores.
    """
    if width > 192 and sm_shared_bytes(index) <= 100 * 1024 and (width <= 224 or dropout > 0):
        return False
    return width % 8 == 0 and width <= _MOST_HEAD_WIDTH


def attend(
    heads: Sequence[Tensor],
    sequences: Sequences,
    window: Window,
    dropout: float,
    scale: float | None,
) -> Tensor:
    """From Q, K and V of `[1, heads, tokens, width]` to `[1, tokens, heads, width]`."""
    query, _, value = heads
    width = query.shape[3]
    is_usual = query.is_cuda and value.shape[3] == width
    if not (is_usual and has_flash_kernel(width, dropout, query.get_device())):
        return _one_at_a_time(heads, sequences.lengths, window, dropout, scale)
    if torch.is_autocast_enabled("cuda"):
        heads = [x.to(torch.get_autocast_dtype("cuda")) for x in heads]
    bounds, longest = sequences.bounds.to(query.device), max(sequences.lengths)
    # `varlen_attn` calls the same kernel through two Python operators, and has no dropout.
    output: Tensor = torch.ops.aten._flash_attention_forward.default(
        *[x.transpose(1, 2).squeeze(0) for x in heads],
        *(bounds, bounds, longest, longest, dropout, window[1] == 0, False),
        scale=scale,
        window_size_left=window[0],
        window_size_right=window[1],
    )[0]
    return output.unsqueeze(0)
