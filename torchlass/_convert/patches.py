"""Patches of torch's linear layer, which converted layers do not go through."""

import warnings

from torch import nn

from .._runtime.internals import stock_linear


def bypassed() -> list[str]:
    is_patched = {
        "F.linear": nn.functional.linear is not stock_linear,
        "nn.Linear.forward": getattr(nn.Linear.forward, "__globals__", None)
        is not vars(nn.modules.linear),
    }
    return [
        f"not reached by the patch of {name}; revert the layers that need it"
        for name in filter(is_patched.get, is_patched)
    ]


def warn_if_bypassed() -> None:
    for advice in bypassed():
        warnings.warn(f"torchlass: converted layers are {advice}", stacklevel=3)
