"""At decode, a block runs its child's first layers itself, so that the norm can join them."""

import ast
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._nn.linear import Linear
from ..._nn.quantized import QuantizedLinear
from ..._ops.block.decoding import can_fold, can_rotate, normed_linears
from ..._ops.block.layers import Layer
from ..._ops.block.norm import Norm
from ..._ops.block.rope import Rotation
from ..fusion import Mlp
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
        if layers is None or not can_fold(input, norm, layers):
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


def run_mlp(mlp: Mlp, module: Any, norm: Norm, stream: Stream) -> Any:
    """None, with nothing run, unless it is a gated MLP and nothing more."""
    input, children = stream.value, module._modules
    fusion = mlp.current(module, input)
    if fusion is None or fusion.gate is None or fusion.before or fusion.after != (fusion.down,):
        return None
    if fusion.later:
        return None
    layers = _foldable([children.get(name) for name in fusion.first_names()], input)
    if layers is None or not can_fold(input, norm, layers := fusion.gate_and_up(layers)):
        return None
    (hidden,) = normed_linears(input, norm, layers, fusion.activation)
    return run_last_layer(children[fusion.down], hidden, stream, ())
