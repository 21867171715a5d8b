"""What the formats that have decoding's kernel share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._plan.device import sm_shared_bytes
from .._runtime import flags, record
from .._spec.config import Config
from .format import Layer

MAX_ROWS = 8
# Every block reads the whole input, so it pays only up to this many values.
_MOST_INPUTS = 64 * 1024
_CONFIG = Config(kernel="normed", tile=(MAX_ROWS, 16, 64), schedule="direct", swap=True)


class Footprint(NamedTuple):
    """The kernel keeps its input in shared memory, in whole steps along K."""

    step: int
    # What a block needs besides: its sums, its padding and one stage of its ring.
    other_bytes: int

    def most_rows(self, depth: int, index: int) -> int:
        """On the device with that index."""
        room = min(_MOST_INPUTS, (sm_shared_bytes(index) - self.other_bytes) // 2)
        return min(MAX_ROWS, room // (depth + -depth % self.step))

    def holds(self, input: Tensor) -> bool:
        depth = input.shape[-1]
        return may_choose(input.numel() <= self.most_rows(depth, input.get_device()) * depth)


# These follow from `gemm/normed_weights.h`.
SIXTEEN_BITS, FEW_BITS = Footprint(512, 27 * 1024), Footprint(2048, 44 * 1024)


def may_choose(by_size: Any) -> bool:
    """Whether a condition on the rows holds, and may decide how their sums are rounded."""
    if is_dynamo_compiling() or type(by_size) is not bool:
        # A size that is symbolic has to stay so. The import is too slow to be made earlier.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        by_size = statically_known_true(by_size)
    return bool(by_size) and not flags.current.batch_invariant


def fits_few_bits(input: Tensor, layers: Sequence[Layer]) -> bool:
    """Whether the kernel can take the input, and these layers' sizes."""
    if input.shape[-1] % 32 or not FEW_BITS.holds(input):
        return False
    return not any([layer.weight.size(0) % 2 for layer in layers])


def note_call(input: Tensor, layers: Sequence[Layer], activation: str) -> None:
    """For `record`, since this kernel has no plan that would report it."""
    if not torch.compiler.is_compiling() and input.is_cuda:
        k, dtype = input.size(-1), str(input.dtype).removeprefix("torch.")
        n = sum(layer.weight.size(0) for layer in layers[: 1 if activation else None])
        call = record.Call(batch=1, m=input.numel() // k, n=n, k=k, dtype=dtype, config=_CONFIG)
        record.note(call)
