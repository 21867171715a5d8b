"""Stand-ins for a model's logits. Its own code works on them, up to `F.cross_entropy`.

They are no tensors, so they go only where loss.py has found nothing but what they implement.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._ops.linear import linear
from ..._ops.loss.function import linear_cross_entropy
from ..._ops.loss.objective import Settings, counted_rows
from ..._ops.loss.restored import Origin, restoring_cross_entropy
from ..._runtime.routing import fallback_reason, is_plain


class Logits:
    """A stand-in for logits. An operation that it cannot put off gives the model a real tensor."""

    dtype: torch.dtype
    device: Any
    shape: Any

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def loss(self, settings: Settings, reduction: str) -> Tensor:
        raise NotImplementedError

    def tanh(self) -> Any:
        raise NotImplementedError

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        raise NotImplementedError

    def to(self, dtype: torch.dtype) -> Any:
        """The dtype is always float32, since `loss.Flow` admits no other cast."""
        return self.float()

    type = to

    def contiguous(self) -> "Logits":
        return self

    def __rmul__(self, factor: Any) -> Any:
        return self * factor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh:
            return args[0].tanh()
        if function is F.cross_entropy:
            return _cross_entropy(*args, **(kwargs or {}))
        # A tensor's operator, with the logits on its right.
        return function(*[_real(argument) for argument in args], **(kwargs or {}))


def _real(value: Any) -> Any:
    return value.tensor() if isinstance(value, Logits) else value


def _cross_entropy(
    input: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    is_usual = (
        is_plain(target)
        and (len(input.shape), target.dim(), target.dtype, target.device)
        == (2, 1, torch.int64, input.device)
        and target.size(0) == input.size(0)
        and (weight is None and size_average is None and reduce is None)
        and reduction in ("mean", "sum", "none")
        and 0 <= label_smoothing <= 1
    )
    if not is_usual:
        options = size_average, ignore_index, reduce, reduction, label_smoothing
        return F.cross_entropy(input.tensor(), target, weight, *options)
    loss = input.loss(Settings(target, None, ignore_index, float(label_smoothing)), reduction)
    return loss if torch.is_autocast_enabled(target.device.type) else loss.to(input.dtype)


def criterion(*args: Any, **kwargs: Any) -> Any:
    """Replaces `nn.CrossEntropyLoss`, since torch.compile's own copy of that takes only tensors."""
    if not is_dynamo_compiling():
        return torch.nn.CrossEntropyLoss(*args, **kwargs)
    return lambda input, target: F.cross_entropy(input, target, *args, **kwargs)


@dataclass(frozen=True)
class Stored(Logits):
    """Real logits, whose float32 copy is put off."""

    values: Tensor
    dtype: torch.dtype
    origin: Origin | None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def tensor(self) -> Tensor:
        return self.values.to(self.dtype)

    def loss(self, settings: Settings, reduction: str) -> Tensor:
        return restoring_cross_entropy(self.values, self.origin, settings, reduction)

    def float(self) -> Any:
        return replace(self, dtype=torch.float32)

    def _after(self, step: Callable[[Tensor], Tensor]) -> Any:
        """Applies a function to the values. The origin keeps it, so it must not hold them."""
        return stored(step(self.values), None if self.origin is None else self.origin.then(step))

    def _computed(self, step: Callable[[Tensor], Tensor]) -> Any:
        dtype = self.dtype
        return self._after(lambda values: step(values.to(dtype)))

    def _reshaped(self, step: Callable[[Tensor], Tensor]) -> Any:
        return replace(self._after(step), dtype=self.dtype)

    def view(self, *sizes: Any) -> Any:
        return self._reshaped(lambda values: values.view(*sizes))

    def reshape(self, *sizes: Any) -> Any:
        return self._reshaped(lambda values: values.reshape(*sizes))

    def flatten(self, *dims: Any) -> Any:
        return self._reshaped(lambda values: values.flatten(*dims))

    def __getitem__(self, index: Any) -> Any:
        return self.tensor()[index]

    def tanh(self) -> Any:
        return self._computed(torch.tanh)

    def __mul__(self, factor: Any) -> Any:
        real = _real(factor)
        return self._computed(lambda values: values * real)

    def __truediv__(self, divisor: Any) -> Any:
        real = _real(divisor)
        return self._computed(lambda values: values / real)


def stored(values: Tensor, origin: Origin | None) -> Stored | Tensor:
    return values if fallback_reason(values) else Stored(values, values.dtype, origin)


@dataclass(frozen=True)
class Deferred(Logits):
    """`inner * linear(input)` that has not been computed, or `outer * tanh` of that."""

    input: Tensor
    # Calls a function of the input, the weight and the bias in the head's place.
    in_head: Callable[[Tensor, Callable[..., Tensor]], Tensor]
    classes: int
    dtype: torch.dtype
    # An upper bound on the number of labels that are not ignored, if the host knows one.
    most_counted: int | None = None
    inner: Any = 1.0
    outer: Any = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.input.shape[:-1], self.classes))

    @property
    def device(self) -> torch.device:
        return self.input.device

    def tensor(self) -> Tensor:
        logits = self.in_head(self.input, linear).to(self.dtype)
        logits = logits if self.inner == 1 else logits * self.inner
        return logits if self.outer is None else logits.tanh() * self.outer

    def loss(self, settings: Settings, reduction: str) -> Tensor:
        rows = self.input
        if self.most_counted is not None and self.most_counted < len(rows) and reduction != "none":
            rows, settings = counted_rows(rows, settings, self.most_counted)

        def loss(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return linear_cross_entropy(
                input,
                weight,
                settings.target,
                linear_bias=bias,
                reduction=reduction,
                ignore_index=settings.ignore_index,
                label_smoothing=settings.smoothing,
                logit_scale=self.inner * (self.outer or 1),
                softcap=self.outer,
            )

        return self.in_head(rows, loss)

    def float(self) -> Any:
        return replace(self, dtype=torch.float32)

    def _as_rows(self) -> "Deferred":
        return replace(self, input=self.input.reshape(-1, self.input.size(-1)))

    def _keeps_rows(self, sizes: Any) -> bool:
        rows = self.input.numel() // self.input.size(-1)
        return sizes in ((-1, self.classes), (rows, self.classes), (rows, -1))

    def view(self, *sizes: Any) -> Any:
        return self._as_rows() if self._keeps_rows(sizes) else self.tensor().view(*sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._as_rows() if self._keeps_rows(sizes) else self.tensor().reshape(*sizes)

    def flatten(self, *dims: Any) -> Any:
        keeps_rows = dims in ((0, -2), (0, self.input.dim() - 2)) and self.input.dim() > 1
        return self._as_rows() if keeps_rows else self.tensor().flatten(*dims)

    def __getitem__(self, index: Any) -> Any:
        """Tokens are picked from the input, and the first classes from the weight."""
        parts, whole = index if isinstance(index, tuple) else (index,), slice(None)
        if not (parts and all(part is ... or isinstance(part, (slice, int)) for part in parts)):
            return self.tensor()[index]
        if len(parts) < self.input.dim() and not any(part is ... for part in parts):
            parts = *parts, whole
        *tokens, last = parts
        if not isinstance(last, slice) or last.start is not None or last.step is not None:
            return self.tensor()[index]
        picked = replace(self, input=self.input[(*tokens, whole)])
        classes = len(range(self.classes)[last])
        return picked if classes == self.classes else picked._with_first(classes)

    def _with_first(self, classes: int) -> "Deferred":
        def in_head(input: Tensor, function: Callable[..., Tensor]) -> Tensor:
            def cropped(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                return function(input, weight[:classes], bias if bias is None else bias[:classes])

            return self.in_head(input, cropped)

        return replace(self, in_head=in_head, classes=classes)

    def tanh(self) -> Any:
        return replace(self, outer=1.0) if self.outer is None else self.tensor().tanh()

    def __mul__(self, factor: Any) -> Any:
        if not _is_positive_number(factor):
            return self.tensor() * _real(factor)
        if self.outer is None:
            return replace(self, inner=self.inner * factor)
        return replace(self, outer=self.outer * factor)

    def __truediv__(self, divisor: Any) -> Any:
        return (
            self * (1 / divisor) if _is_positive_number(divisor) else self.tensor() / _real(divisor)
        )


def _for_the_caller(value: Any) -> Any:
    return None if isinstance(value, Deferred) else _real(value)


def without_stand_ins(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a forward so that it returns real logits, or None for ones that were never computed.

    It goes outside the forward's decorators, which would drop a None from a tuple.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if type(output) is tuple:
            return tuple(_for_the_caller(value) for value in output)
        if not isinstance(getattr(output, "logits", None), Logits):
            return output
        return type(output)(**{name: _for_the_caller(value) for name, value in output.items()})

    return run


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < torch.inf
