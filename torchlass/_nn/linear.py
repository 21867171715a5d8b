"""Drop-in modules."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.jit import is_scripting  # type: ignore[attr-defined]

from .._ops.linear import linear
from .fp8_selection import wants_fp8


def _can_be_a_leaf(layer: torch.nn.Module, input: Any) -> bool:
    """Whether torch.fx may record it as one call, which fx itself does only for torch's layers.

    Any hooks have been traced by now, and such a call would run them again.
    """
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    root = getattr(input.tracer, "root", layer)
    return type(layer) is Linear and not has_hooks and root is not layer


def _call_as_a_leaf(layer: torch.nn.Module, input: Any) -> Tensor:
    tracer = input.tracer
    output: Tensor = tracer.create_proxy("call_module", tracer.path_of_module(layer), (input,), {})
    return output


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on torchlass's kernels: same constructor, initialisation and state_dict."""

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript compiles only the branch that it takes.
        if is_scripting():
            return torch.nn.functional.linear(input, self.weight, self.bias)
        elif isinstance(input, Proxy) and _can_be_a_leaf(self, input):
            return _call_as_a_leaf(self, input)
        else:
            return linear(input, self.weight, self.bias, fp8=wants_fp8(self, input))
