"""A block runs its child's first layers itself, so that the norm can join them."""

import ast
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._nn.linear import Linear
from ..._nn.quantized import QuantizedLinear
from ..._ops.block.decoding import can_fold, can_rotate, is_decoding, normed_linears
from ..._ops.block.encoded import feed_forward_normed, project_normed
from ..._ops.block.folded import can_fold_norm, folded
from ..._ops.block.layers import Layer
from ..._ops.block.nodes import autocast_dtype
from ..._ops.block.norm import Norm
from ..._ops.block.rope import Rotation
from ..._runtime.recomputation import as_in_forward
from ..fusion import Fusion, Mlp
from ..layers import layers_of
from ..source.patterns import Found, match, name_of
from ..stream import Stream, run_last_layer
from .attention import Rotate, SharedInput

# An attention that starts so does nothing to its queries and keys but rotate them.
_ROTATING_START = (
    "TOKENS = X.shape[:-1]",
    "SHAPE = (*TOKENS, -1, self.WIDTH)",
    "Q = self.FIRST(X).view(SHAPE).transpose(1, 2)",
    "K = self.SECOND(X).view(SHAPE).transpose(1, 2)",
    "V = self.THIRD(X).view(SHAPE).transpose(1, 2)",
    "COS, SIN = ANGLES",
    "Q, K = FUNCTION(Q, K, COS, SIN)",
)


def _foldable(modules: list[Any], input: Tensor) -> list[Layer] | None:
    """An adapter's wrapper is not asked, since that would run its dropout."""
    kind = type(modules[0])
    for module in modules:
        if type(module) is not kind or (kind is not Linear and kind is not QuantizedLinear):
            return None
    return layers_of(modules, input)


def _feeding_gemms(norm: Norm, input: Tensor) -> Norm | None:
    """The norm with a result that GEMMs read as it is, if it has a kernel."""
    if autocast := autocast_dtype(input):
        norm = norm._replace(dtype=autocast)
    return norm if norm.dtype is (autocast or input.dtype) and norm.has_kernel(input) else None


def rotating_start(body: list[ast.stmt], parameters: list[str]) -> tuple[str, str] | None:
    """The parameter that holds the angles, and the attribute that is a head's width."""
    found: Found | None = {"": None}
    for pattern, statement in zip(_ROTATING_START, [*body, None], strict=False):
        found = found and match(pattern, statement, **found)
    if not found:
        return None
    names = [name_of(part) for part in found.values() if isinstance(part, ast.AST)]
    is_plain = None not in names and len(set(names)) == len(names)
    has_parameters = (
        [found["X"].id] == parameters[1:2] and found["ANGLES"].id in parameters
        if is_plain
        else False
    )
    return (found["ANGLES"].id, found["WIDTH"]) if has_parameters else None


@dataclass(frozen=True)
class Opening:
    """The layers that alone read an attention's input, and the rotation that may follow at once."""

    layers: SharedInput
    rotate: Rotate | None
    start: tuple[str, str] | None

    def run(self, module: Any, norm: Norm, stream: Stream, keywords: dict[str, Any]) -> bool:
        """Leaves their outputs with the stream, if it can."""
        input = stream.value
        layers = _foldable([getattr(module, name) for name in self.layers.names], input)
        if layers is None:
            return False
        if not is_decoding(input):
            if feeding := _feeding_gemms(norm, input):
                outputs = project_normed(input, feeding, layers)
                stream.projected = stream.keep_alias(outputs, len(layers))
            return feeding is not None
        if not can_fold(input, norm, layers):
            return False
        rotation = self._rotation(module, input, layers, keywords)
        stream.projected = normed_linears(input, norm, layers, rotation=rotation)
        stream.is_rotated = rotation is not None
        return True

    def _rotation(
        self, module: Any, input: Tensor, layers: list[Layer], keywords: dict[str, Any]
    ) -> Rotation | None:
        if self.rotate is None or self.start is None or input.dim() != 3:
            return None
        angles, rotary = keywords.get(self.start[0]), self.rotate.rotary
        if (
            not isinstance(angles, tuple)
            or len(angles) != 2
            or not rotary.is_in_use(module, self.rotate.binding.read())
        ):
            return None
        width = getattr(module, self.start[1])
        rotation = rotary.rotation_for(input, width, *angles)
        if rotation is not None and rotation.cos.size(0) == 1 and input.size(0) > 1:
            cos, sin = (a.expand(input.size(0), -1, -1) for a in rotation[:2])
            rotation = rotation._replace(cos=cos, sin=sin)
        return (
            rotation
            if rotation is not None and can_rotate(input, rotation, layers, width)
            else None
        )


def may_open(fusion: Any, input: Tensor) -> bool:
    """A quick look at a fused child. A compiler gets the norm apart, except at decode."""
    if is_decoding(input):
        return True
    return not is_compiling() and (isinstance(fusion, Mlp) or fusion.opening is not None)


def _bare_fusion(mlp: Mlp, module: Any, input: Tensor) -> Fusion | None:
    """The one that holds, if it is an MLP and nothing more."""
    for fusion in mlp.fusions:
        is_bare = not (fusion.before or fusion.later) and fusion.after == (fusion.down,)
        if is_bare and as_in_forward(module, fusion.trace.holds(module, input)):
            return fusion
    return None


def _layers_of(fusion: Fusion, children: Any, input: Tensor) -> list[Layer] | None:
    layers = _foldable([children.get(n) for n in (*fusion.first_names(), fusion.down)], input)
    return layers and [*fusion.gate_and_up(layers[:-1]), layers[-1]]


def open_mlp(mlp: Mlp, module: Any, norm: Norm, stream: Stream) -> Any:
    """None, with nothing run, if the MLP has to be called."""
    fusion = _bare_fusion(mlp, module, stream.value)
    run = _decode_mlp if is_decoding(stream.value) else _normed_mlp
    return fusion and run(fusion, module._modules, norm, stream)


def _decode_mlp(fusion: Fusion, children: Any, norm: Norm, stream: Stream) -> Any:
    input, modules = stream.value, [children.get(name) for name in fusion.first_names()]
    layers = fusion.gate and _foldable(modules, input)
    if not layers or not can_fold(input, norm, layers := fusion.gate_and_up(layers)):
        return None
    (hidden,) = normed_linears(input, norm, layers, fusion.activation)
    return run_last_layer(children[fusion.down], hidden, stream, ())


def _normed_mlp(fusion: Fusion, children: Any, given: Norm, stream: Stream) -> Any:
    input, layers = stream.value, _layers_of(fusion, children, stream.value)
    if layers is None or (norm := _feeding_gemms(given, input)) is None:
        return None
    adds_input = stream.take_residual(input, layers[-1], ()) is not None
    outputs = feed_forward_normed(input, norm, layers, fusion.activation, adds_input)
    return stream.keep_alias(outputs, 1)[0]


def fold_mlp(
    mlp: Mlp, module: Any, norm: Norm, input: Tensor, last: Layer, residual: Tensor
) -> Any:
    """See `folded`. None, with nothing run, if that cannot take them."""
    fusion = _bare_fusion(mlp, module, residual)
    if fusion is None or fusion.gate is None or _feeding_gemms(norm, residual) is None:
        return None
    layers = _layers_of(fusion, module._modules, residual)
    if layers is None or not can_fold_norm(input, residual, norm, layers := [last, *layers]):
        return None
    return folded(input, residual, norm, layers, fusion.activation)
