"""Lets torch 2.11's FSDP2 shard integer parameters, as later releases do.

It would have them require a gradient for a moment, which raises, and would cast them to
`param_dtype`. Floating-point parameters run its own code.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime.import_hook import when_imported


class _StayFrozen(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.requires_grad_ else func(*args, **(kwargs or {}))


def _frozen_for_integers(method: Any, tensor_of: Callable[..., Tensor]) -> Any:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensor = tensor_of(*args)
        if tensor.is_floating_point() or tensor.is_complex():
            return method(*args, **kwargs)
        with _StayFrozen():
            return method(*args, **kwargs)

    return wrapper


def _allow_integers(source: ModuleType) -> None:
    kind = source.FSDPParam
    stock = kind.init_dtype_attrs

    def init_dtype_attrs(self: Any, mp_policy: Any) -> None:
        stock(self, mp_policy)
        if not (self.orig_dtype.is_floating_point or self.orig_dtype.is_complex):
            self.param_dtype = None

    kind.init_dtype_attrs = init_dtype_attrs
    kind._init_sharded_param = _frozen_for_integers(
        kind._init_sharded_param, lambda _, param, *others: param
    )
    kind.to_sharded_post_forward = _frozen_for_integers(
        kind.to_sharded_post_forward, lambda self: self.sharded_param
    )


if torch.__version__.startswith("2.11."):
    when_imported("torch.distributed.fsdp._fully_shard._fsdp_param", _allow_integers)
