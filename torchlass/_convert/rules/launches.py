"""What a step of layers does at each call. `Layers.resolve` puts these together, once for a plan.

Each launch takes a `Branch` and then the arguments of `Branch.run`. It returns the outputs, or None
if it cannot take these tensors.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._nn import fp8_selection
from ..._ops.block.branch import Branch
from ..._ops.block.composed import adapter_dtype, with_adapter
from ..._runtime.activations import activated
from ..._runtime.native import binding
from ..._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES
from ..._weights.few_rows import may_choose
from ..._weights.format import Layer
from ..._weights.fp8 import FP8
from ..assumptions import Obstacle
from ..site import LayerFacts

# Up to this many outputs, a `cat` of a packed layer's gradients is quicker than its parts' GEMMs.
MOST_OF_WHOLE = 2**22
Run = Callable[..., Any]
# One for each dtype that the input may have.
Branches = dict[torch.dtype, Branch]


@dataclass(frozen=True)
class Unbinding:
    """`output.view(sizes).permute(order).unbind(dim)`, where the parts are a dimension of three."""

    # Code for the sizes, from the step's further inputs.
    sizes: str
    order: tuple[int, ...] | None
    dim: int

    def fits(self, input: Tensor, sizes: Any) -> bool:
        """Whether that dimension comes right after the tokens'."""
        axis, order = input.dim() - 1, self.order or range(len(sizes))
        return (
            axis < len(sizes) - 1 == len(order) - 1
            and -len(order) <= self.dim < len(order)
            and order[self.dim] == axis
            and tuple(sizes[: axis + 1]) == (*input.shape[:-1], 3)
        )

    def parts(self, whole: Tensor, sizes: Any) -> Sequence[Tensor]:
        stacked = whole.reshape(sizes)
        return (stacked if self.order is None else stacked.permute(self.order)).unbind(self.dim)

    def shaped(self, part: Tensor, sizes: Any) -> Tensor:
        axis = part.dim() - 1
        part = part.reshape(*sizes[:axis], *sizes[axis + 1 :])
        if self.order is None:
            return part
        return part.permute([dim - (dim > axis) for dim in self.order if dim != axis])


@dataclass(frozen=True)
class Cut:
    """How a packed layer's output is cut up. A width of None is an equal share of the rest."""

    widths: tuple[int | None, ...]
    # Whether the last part is an MLP's gate.
    is_reversed: bool = False
    # The output's number of dimensions, if the code counts them from the front.
    rank: int | None = None
    # If the parts are returned as heads.
    heads: Unbinding | None = None
    # Whether the model may write to the parts, which autograd forbids after `split` or `unbind`.
    is_sliced: bool = False

    def widths_of(self, layer: LayerFacts) -> list[int]:
        rest, shares = layer.outputs - sum(filter(None, self.widths)), self.widths.count(None)
        widths = [rest // max(shares, 1) if width is None else width for width in self.widths]
        if sum(widths) != layer.outputs or min(widths) <= 0:
            raise Obstacle(f"{layer.label} is not cut into {len(widths)} whole parts")
        return widths


def checking(
    choices: dict[torch.dtype, tuple[Branch, Run]],
    device: torch.device | None,
    layers: list[LayerFacts],
    copied: Collection[torch.dtype],
) -> Run:
    """The outermost launch: checks the input and the residual, and picks the branch by dtype."""
    depth, width = layers[0].inputs, layers[-1].outputs

    def run(input: Any, residual: Any, weight: Any, bias: Any, *rows: Any) -> Any:
        # A collective's result waits, and becomes a plain tensor, inside any operator.
        if type(input) not in PLAIN_TYPES and type(input).__name__ != "AsyncCollectiveTensor":
            return None
        choice = choices.get(input.dtype)
        if (
            choice is None
            or input.device != device
            or input.is_nested
            or input.layout is not torch.strided
        ):
            return None
        (branch, launch), shape = choice, input.shape
        if not shape or shape[-1] != depth or input.numel() == 0:
            return None
        if residual is not None and (
            type(residual) not in PLAIN_TYPES
            or residual.is_nested
            or residual.shape != (*shape[:-1], width)
            or residual.dtype not in (branch.dtype, torch.float32)
            or residual.device != device
            or residual.layout is not torch.strided
        ):
            return None
        if input.dtype in copied and torch.is_grad_enabled():
            copy = input.clone()
            input, residual = copy, copy if residual is input else residual
        return launch(branch, input, residual, weight, bias, *rows)

    return run


def plain(activation: str, config: str) -> Run:
    """Launches plain layers through `linear`, whose autograd node in C++ takes less host time."""

    def launch(_: Branch, input: Any, residual: Any, __: Any, ___: Any, rows: Any) -> Any:
        linear = (torch.ops.torchlass if is_dynamo_compiling() else binding).activated_linear
        weight, bias = rows[0][:2]
        output = linear(input, weight, bias, residual, None, config, activation, [], [], [], [])
        for weight, bias, *_ in rows[1:]:
            output = output * linear(input, weight, bias, None, None, config, "", [], [], [], [])
        return (output,)

    return launch


def in_fp8(some: Branch, is_several: bool) -> Run:
    def launch(branch: Branch, input: Any, *others: Any) -> Any:
        if fp8_selection.has_enough_tokens(input):
            return rounding[branch.dtype].run(input, *others)
        return None if is_several and not branch.is_half else branch.run(input, *others)

    rounding = {dtype: replace(some, format=FP8, dtype=dtype) for dtype in KERNEL_DTYPES}
    return launch


def with_adapter_apart(base: Run) -> Run:
    """Computes the adapter separately, and gives its result to the layer as a residual."""

    def launch(branch: Branch, input: Any, residual: Any, _: Any, __: Any, rows: Any) -> Any:
        layer = Layer(*rows[0])
        addend = with_adapter(input, layer, residual)
        return base(branch, input, addend, None, None, [Layer(layer.weight, layer.bias)])

    return launch


def activating(layers: Run, activation: str) -> Run:
    def launch(*arguments: Any) -> Any:
        pre = layers(*arguments)
        return pre and (activated(activation, pre),)

    return launch


def casting_back(layers: Run, dtype: torch.dtype) -> Run:
    """Casts the result to `dtype`, for a layer that keeps its input's dtype under autocast."""

    def launch(branch: Branch, input: Any, residual: Any, *others: Any) -> Any:
        outputs = layers(branch, input, residual, *others)
        total = dtype if residual is None else torch.promote_types(dtype, residual.dtype)
        return outputs and (outputs[0].to(total), *outputs[1:])

    return launch


def dropping(layers: Run) -> Run:
    """Applies the adapters' dropout to the input.

    It comes after all checks. If the launch then refused, the unfused code would draw again.
    """

    def dropped(input: Any, layer: Layer) -> Layer:
        if layer.dropped is None:
            return layer
        cast = input.to(adapter_dtype(input.dtype, layer.down))
        is_module = callable(dropout := layer.dropped)
        return layer._replace(dropped=dropout(cast) if is_module else F.dropout(cast, dropout))

    def launch(
        branch: Branch, input: Any, residual: Any, weight: Any, bias: Any, rows: Any, *heads: Any
    ) -> Any:
        rows = [dropped(input, Layer(*row)) for row in rows]
        return layers(branch, input, residual, weight, bias, rows, *heads)

    return launch


def checking_cut(layers: Run, cut: Cut) -> Run:
    def launch(branch: Branch, input: Any, *others: Any) -> Any:
        is_misshapen = cut.heads and not cut.heads.fits(input, others[-1])
        if is_misshapen or cut.rank not in (None, input.dim()):
            return None
        return layers(branch, input, *others)

    return launch


def cutting(layers: Run, cut: Cut, layer: LayerFacts, activation: str) -> Run:
    """Launches a packed layer, and returns the parts of its output.

    Where it pays, the weight is split instead, so that backward needs no `cat` of the parts'
    gradients.
    """
    widths, width, depth = cut.widths_of(layer), layer.outputs, layer.inputs
    may_stay_whole = layer.is_plain and not cut.is_sliced

    def launch(
        branch: Branch,
        input: Any,
        residual: Any,
        weight: Any,
        bias: Any,
        rows: Any,
        sizes: Any = None,
    ) -> Any:
        is_whole = not activation and (
            not torch.is_grad_enabled()
            # An adapter's dropout would be drawn once, but its gradient taken for each part.
            or rows[0][4] is not None
            or (may_stay_whole and may_choose(input.numel() * width <= MOST_OF_WHOLE * depth))
        )
        if not is_whole:
            split = Layer(*rows[0]).split(widths)
            rows = [*(split[::-1] if cut.is_reversed else split), *rows[1:]]
        outputs = layers(branch, input, residual, weight, bias, rows)
        if outputs is None or activation:
            return outputs
        parts, others = outputs[: len(rows)], outputs[len(rows) :]
        if is_whole and not cut.is_sliced:
            whole = parts[0]
            return *(
                cut.heads.parts(whole, sizes) if cut.heads else whole.split(widths, -1)
            ), *others
        if is_whole:
            ends = zip(itertools.accumulate(widths), widths, strict=True)
            parts = [parts[0].narrow(-1, end - size, size) for end, size in ends]
        if cut.heads:
            parts = [cut.heads.shaped(part, sizes) for part in parts]
        return *parts, *others

    return launch
