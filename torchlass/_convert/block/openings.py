"""A block runs its attention's first layers itself, so that the norm and RoPE can join them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ..._ops.block.decoding import (
    Ending,
    can_fold,
    can_rotate,
    few_rows,
    is_decoding,
    rotating,
)
from ..._ops.block.encoded import project_normed
from ..._ops.block.layers import Layer
from ..._ops.block.norm import Norm
from ..._runtime.recomputation import as_in_forward
from ..layers import bare_layers_of
from ..norms import feeding_gemms
from ..stream import Stream
from .attention import Packed, Rotate, SharedInput
from .starts import Start


@dataclass(frozen=True)
class Opening:
    """The layers that alone read an attention's input, and the rotation that may follow at once."""

    names: tuple[str, ...]
    # Both or neither. A packed layer needs them.
    rotate: Any
    start: Any

    def run(self, module: Any, norm: Norm, stream: Stream, keywords: dict[str, Any]) -> bool:
        """Leaves their outputs with the stream, if it can."""
        input = stream.value
        if is_decoding(input):
            return self._decode(module, norm, stream, keywords)
        layers = bare_layers_of([getattr(module, name) for name in self.names], input)
        if layers is None or (feeding := feeding_gemms(norm, input)) is None:
            return False
        # A compiler, and a packed layer, do better with the norm apart.
        if len(layers) > 1 and not is_compiling():
            outputs = project_normed(input, feeding, layers)
            stream.projected = stream.keep_alias(outputs, len(layers))
        return stream.projected is not None

    def _decode(self, module: Any, norm: Norm, stream: Stream, keywords: dict[str, Any]) -> bool:
        """Likewise, for a stream that `is_decoding`."""
        input, ending = stream.value, None
        layers = bare_layers_of([getattr(module, name) for name in self.names], input)
        layers = layers and self._apart(module, layers)
        if not layers or not can_fold(input, norm, layers):
            return False
        if self.start is not None:
            ending = self._rotating_ending(module, input, layers, keywords)
        stream.projected = few_rows(input, norm, layers, ending or Ending())
        stream.is_rotated = ending is not None
        return True

    def _apart(self, module: Any, layers: list[Layer]) -> list[Layer] | None:
        if len(layers) > 1:
            return layers
        widths = self.start.packed_widths(module)
        widths.append(layers[0].weight.size(0) - sum(widths))
        return layers[0].rows(widths) if min(widths) > 0 else None

    def _rotating_ending(
        self, module: Any, input: Tensor, layers: list[Layer], keywords: dict[str, Any]
    ) -> Ending | None:
        start, rotary = self.start, self.rotate.rotary
        angles, width = keywords.get(start.angles), getattr(module, start.width)
        is_known = as_in_forward(module, rotary.is_in_use(module, self.rotate.binding.read()))
        if not (is_known and isinstance(angles, tuple) and len(angles) == 2 and input.dim() == 3):
            return None
        if (rotation := rotary.rotation_for(input, width, *angles)) is None:
            return None
        if rotation.cos.size(0) == 1 and input.size(0) > 1:
            cos, sin = (a.expand(input.size(0), -1, -1) for a in rotation[:2])
            rotation = rotation._replace(cos=cos, sin=sin)
        return rotating(rotation) if can_rotate(input, rotation, layers, width) else None


def opening_of(steps: list[Any], readers: Any, start: Start | None) -> Opening | None:
    """The stream holds one step's outputs, and one flag for its rotation."""
    firsts = [step for step in steps if isinstance(step, (SharedInput, Packed))]
    rotations = [step for step in steps if isinstance(step, Rotate)]
    if len(firsts) != 1:
        return None
    names = firsts[0].names if isinstance(firsts[0], SharedInput) else (firsts[0].name,)
    if names != readers:
        return None
    if start is not None and len(rotations) == 1 and not rotations[0].norms:
        return Opening(names, rotations[0], start)
    return Opening(names, None, None) if len(names) > 1 else None
