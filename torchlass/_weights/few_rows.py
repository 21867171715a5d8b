"""What the formats that have decoding's kernel share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._plan.device import has_every_family
from .._runtime import flags, record
from .._spec.config import Config
from .format import Layer

MAX_ROWS = 8
# For weights of few bits, the kernel keeps the input in shared memory in whole steps of this depth.
# Beside its ring, Hopper has room for the first number of values, and any GPU for the second.
_STEP, _MOST_INPUTS, _MOST_INPUTS_ANYWHERE = 2048, 64 * 1024, 28 * 1024
_CONFIG = Config(kernel="normed", tile=(MAX_ROWS, 16, 64), schedule="direct", swap=True)


def may_choose(by_size: Any) -> bool:
    """Whether a condition on the rows holds, and may decide how their sums are rounded."""
    if is_dynamo_compiling() or type(by_size) is not bool:
        # A size that is symbolic has to stay so. The import is too slow to be made earlier.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        by_size = statically_known_true(by_size)
    return bool(by_size) and not flags.current.batch_invariant


def fits_few_bits(input: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether the kernel can take the input, and these layers' sizes."""
    depth = input.shape[-1]
    room = _MOST_INPUTS if has_every_family(input.get_device()) else _MOST_INPUTS_ANYWHERE
    most_rows = min(MAX_ROWS, room // (depth + -depth % _STEP))
    if depth % 32 or not may_choose(input.numel() <= most_rows * depth):
        return False
    return not any([layer.weight.size(0) % 2 for layer in layers])


def note_call(input: Tensor, layers: Sequence[Layer], activation: str) -> None:
    """For `record`, since this kernel has no plan that would report it."""
    if not torch.compiler.is_compiling() and input.is_cuda:
        k, dtype = input.size(-1), str(input.dtype).removeprefix("torch.")
        n = sum(layer.weight.size(0) for layer in layers[: 1 if activation else None])
        call = record.Call(batch=1, m=input.numel() // k, n=n, k=k, dtype=dtype, config=_CONFIG)
        record.note(call)
