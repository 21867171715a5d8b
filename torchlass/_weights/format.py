"""What a format of weight gives the autograd node of `_ops/block/branch.py`.

A format runs GEMMs, outside autograd. It returns the tensors that it needs again as a tuple, which
the node saves and hands back. Which tensors those are is the format's own business.
"""

import enum
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# A gated MLP has three layers, and so do Q, K and V.
MAX_LAYERS = 3
# `set(map(type, values)) == ABSENT` tests that all are None, with no Python frame.
ABSENT = {type(None)}
Saved = tuple[Tensor | None, ...]
Gradients = list[Tensor | None]
# A norm's weight, bias, epsilon, the offset of its weight, and whether it takes the mean away.
NormArguments = tuple[Tensor | None, Tensor | None, float, float, bool]


class Layer(NamedTuple):
    """`x @ weight.T + bias + scale * x @ down.T @ up.T`. Dropout gives the adapter its own x."""

    # A tensor, or a frozen format's named tuple.
    weight: Any
    bias: Any = None
    down: Any = None
    up: Any = None
    dropped: Any = None
    scale: Any = 1.0

    def split(self, widths: Sequence[int]) -> list["Layer"]:
        """Cuts it by output features, such as a fused QKV layer into its three parts."""
        absent = [None] * len(widths)
        weights, biases, ups = (
            absent if t is None else t.split(widths) for t in (self.weight, self.bias, self.up)
        )
        parts = zip(weights, biases, ups, strict=True)
        return [Layer(w, bias, self.down, up, self.dropped, self.scale) for w, bias, up in parts]


# From a tuple of all its fields. This runs no Python code, unlike `Layer._make`.
as_layer = functools.partial(tuple.__new__, Layer)


class Rotating(NamedTuple):
    """RoPE of whole heads, on the first two of a launch's outputs."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    interleaved: bool = False
    head_width: int = 0


@dataclass(frozen=True, kw_only=True)
class Settings:
    # The dtype of the GEMMs' outputs, and of their operands unless those are quantised.
    dtype: torch.dtype
    # An MLP's, between its last layer and the others.
    activation: str = ""
    config: str = ""

    @property
    def is_half(self) -> bool:
        """float32 has no kernels that take several layers, adapters or packed weights."""
        return self.dtype is not torch.float32


class Keep(enum.Enum):
    """What backward will need of an MLP's hidden layer."""

    NOTHING = enum.auto()
    # Only the last layer gets gradients.
    HIDDEN = enum.auto()
    PRE_ACTIVATIONS = enum.auto()


class Backward(Protocol):
    """The backward pass of layers that share an input, given their outputs' gradients.

    `wanted` has a `Layer` for each, whose fields are the dtypes of the gradients that it needs.
    """

    def grad_input(self, dtype: torch.dtype, addend: Tensor | None) -> Tensor: ...

    def grad_layers(self, input: Saved, saved: Saved, totals: Sequence[Layer]) -> list[Layer]:
        """For each layer, a `Layer` of its gradients.

        `input` is from `read` or `through_activation`, and `saved` from the layers' forward.
        `totals` has the `.grad` tensors that may be added to. A gradient that was added is None.
        """

    def through_activation(
        self, first: Sequence[Layer], wanted: Sequence[Layer], wants_input: bool, saved: Saved
    ) -> tuple["Backward | None", Saved]:
        """For an MLP's last layer: the first layers' backward if needed, and the hidden layer."""


class WeightFormat(Protocol):
    # Exported programs store it, so it must not change.
    name: str
    # Whether backward can be differentiated again, by multiplying with `decoded` weights.
    has_second_derivative: bool
    # Whether `read` saves its operand as it is, so that a norm's backward can write it again.
    saves_plain_input: bool
    takes_adapters: bool
    # Whether `few_rows` can ever take a call.
    has_few_rows: bool

    def decoded(self, weight: Any, dtype: torch.dtype) -> Tensor: ...

    def flatten(self, weight: Any) -> tuple[Sequence[Tensor | None], Sequence[int]]:
        """The weight as tensors and integers, which an operator can take as arguments."""

    def unflatten(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> Any: ...

    def load(self, layers: Sequence[Layer], settings: Settings) -> tuple[Sequence[Layer], Saved]:
        """The layers, made ready for forward's GEMMs, and the copies that `reload` will need."""

    def reload(self, layers: Sequence[Layer], saved: Saved, settings: Settings) -> Sequence[Layer]:
        """The layers, made ready for backward's GEMMs. `saved` is from `load`."""

    def read(
        self, input: Tensor, norm: NormArguments | None, settings: Settings, saves: bool
    ) -> tuple[Any, Tensor | None, Saved]:
        """The GEMMs' left operand, the norm's statistics, and what the weights' gradients need."""

    def project(
        self, operand: Any, layers: Sequence[Layer], residual: Tensor | None, settings: Settings
    ) -> tuple[Sequence[Tensor], Saved]:
        """Each layer's output. Only a lone layer takes a residual."""

    def saved_by_project(self, operand: Any, layers: Sequence[Layer], settings: Settings) -> Saved:
        """What `project` would save, without computing the outputs."""

    def activate(
        self, operand: Any, layers: Sequence[Layer], last: Layer, settings: Settings, keep: Keep
    ) -> tuple[Any, Saved]:
        """`activation(gate) * up`, or `activation(up)`, as the last layer's operand."""

    def few_rows(
        self,
        input: Tensor,
        norm: NormArguments,
        layers: Sequence[Layer],
        activation: str,
        rotating: Rotating,
    ) -> Sequence[Tensor] | None:
        """An RMSNorm and the layers after it in one launch, or None if no kernel takes them."""

    def backward(
        self,
        layers: Sequence[Layer],
        grads: Sequence[Tensor | None],
        wanted: Sequence[Layer],
        wants_input: bool,
        settings: Settings,
    ) -> Backward: ...


FORMATS: dict[str, WeightFormat] = {}


def registered(format: WeightFormat) -> WeightFormat:
    return FORMATS.setdefault(format.name, format)
