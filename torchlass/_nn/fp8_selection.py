"""Which calls of a converted layer run in FP8."""

from torch import Tensor, nn

from .._runtime import flags

# An attribute of the layer, so that copies and pickles keep it and the state_dict does not.
MARK = "_runs_in_fp8"
# With fewer tokens, rounding the weight takes longer than FP8 saves.
FEWEST_TOKENS = 1024


def has_enough_tokens(input: Tensor) -> bool:
    return flags.current.batch_invariant or input.numel() >= FEWEST_TOKENS * input.size(-1)


def wants_fp8(layer: nn.Module, input: Tensor) -> bool:
    is_marked = MARK in layer.__dict__ and isinstance(input, Tensor) and input.dim() > 0
    return is_marked and has_enough_tokens(input)
