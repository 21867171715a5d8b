"""When a call may use the kernel for a few rows (`gemm/normed.h`), which serves decoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._plan.device import LEAST_SHARED_BYTES, sm_shared_bytes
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

    def holds(self, input: Tensor) -> bool:
        """Whether the input fits, and `may_choose` allows choosing the kernel by that."""
        depth, room = input.shape[-1], (LEAST_SHARED_BYTES - self.other_bytes) // 2
        padded = depth + -depth % self.step
        # This runs for each layer of each token, so the GPU is asked only if K is long.
        if MAX_ROWS * padded > room:
            room = min(_MOST_INPUTS, (sm_shared_bytes(input.get_device()) - self.other_bytes) // 2)
        fits = input.numel() <= min(MAX_ROWS, room // padded) * depth
        if is_dynamo_compiling() or type(fits) is not bool:
            return may_choose(fits)
        return fits and not flags.current.batch_invariant


# These follow from `gemm/normed_weights.h`.
SIXTEEN_BITS, FEW_BITS = Footprint(512, 27 * 1024), Footprint(2048, 44 * 1024)


def may_choose(by_size: Any) -> bool:
    """Whether a condition on the number of rows holds, and may be used to choose a kernel.

    Kernels round differently, so `batch_invariant` forbids that.
    """
    if is_dynamo_compiling() or type(by_size) is not bool:
        # `bool` would add a guard on a symbolic size. This import is too slow for the top.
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
