"""Keeps a tensor that backward needs from being changed in place.

A fused node may save a tensor that the stock code does not, such as a norm's input, of which stock
keeps a float32 copy. The model's code, or its caller, is then free to change that tensor. So the
node gets a copy, unless the tensor is private: made during a sealed call, which is a call of a
module in which no code writes in place. What such a call returns is never a saved tensor.
"""

import copy
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .internals import current_graph_task
from .recomputation import as_in_forward
from .routing import is_plain


def _has_storage(value: object) -> bool:
    return is_plain(value) and value.layout is torch.strided  # type: ignore[attr-defined]


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (tuple, list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)
    elif _has_storage(value):
        yield value


class _SealedCall:
    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._callers: set[Any] | None = None
        self.saved = weakref.WeakSet[Any]()

    def owns(self, tensor: Tensor) -> bool:
        if self._callers is None:
            # Reentrant checkpointing hands each block a new leaf, and runs its backward at once.
            is_recomputing = current_graph_task() != -1
            self._callers = {
                given.untyped_storage()
                for given in _tensors_in(self._arguments)
                if not (is_recomputing and given.is_leaf and given.requires_grad)
            }
        return _has_storage(tensor) and tensor.untyped_storage() not in self._callers

    def released(self, result: Any) -> Any:
        """With a copy in the place of each tensor that has been saved."""
        if not any(tensor.untyped_storage() in self.saved for tensor in _tensors_in(result)):
            return result
        if isinstance(result, Tensor):
            return result.clone()
        if isinstance(result, tuple):
            return getattr(result, "_make", type(result))(map(self.released, result))
        result = copy.copy(result)
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = self.released(result[key])
        return result


class _Thread(threading.local):
    call: _SealedCall | None = None


_thread = _Thread()


def needs_seal() -> bool:
    return not is_dynamo_compiling() and _thread.call is None and torch.is_grad_enabled()


def call_sealed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function that changes no tensor in place, and while `needs_seal`."""
    call = _thread.call = _SealedCall((args, kwargs))
    try:
        result = function(*args, **kwargs)
    finally:
        _thread.call = None
    return call.released(result) if call.saved else result


def private(tensor: Tensor) -> Tensor:
    """For a node to save: the tensor, or a copy if other code could change it."""
    if not torch.is_grad_enabled():
        return tensor
    if is_dynamo_compiling():
        # Inductor makes every write out of place, and then drops the copy.
        return tensor.clone()
    call, is_private = _thread.call, False
    if call is not None and (is_private := call.owns(tensor)):
        call.saved.add(tensor.untyped_storage())
    return tensor if as_in_forward(_thread, is_private) else tensor.clone()
