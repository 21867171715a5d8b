"""A block runs its attention's first layers itself, so that the norms and RoPE can join them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._ops.block.decoding import (
    Ending,
    can_fold,
    can_join,
    can_rotate,
    is_decoding,
    normed_linears,
    rotating,
)
from ..._ops.block.encoded import project_normed
from ..._ops.block.layers import Layer
from ..._ops.block.norm import Norm
from ..._ops.block.rope import Rotation
from ..._ops.block.rotated import WIDTHS, can_rotate_outputs, rotated, rotating_pays
from ..._runtime.recomputation import as_in_forward
from ..layers import bare_layers_of
from ..norms import feeding_gemms, skippable_norm
from ..stream import Stream
from .attention import Packed, Rotate, SharedInput, with_norms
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
            return self.decode(module, norm, stream, keywords)
        layers = bare_layers_of([getattr(module, name) for name in self.names], input)
        if layers is None or (feeding := feeding_gemms(norm, input)) is None:
            return False
        if as_in_forward(module, self._may_rotate(module, input) and rotating_pays(input, layers)):
            self._run_rotated(module, feeding, layers, stream, keywords)
        # A compiler, and a packed layer, do better with the norm apart.
        if not stream.is_rotated and len(layers) > 1 and not is_compiling():
            outputs = project_normed(input, feeding, layers)
            stream.projected = stream.keep_alias(outputs, len(layers))
        return stream.projected is not None

    def _may_rotate(self, module: Any, input: Tensor) -> bool:
        """A quick look, to save the host's time. A float32 stream comes with float32 angles."""
        start = self.start
        if start is None or start.token_norms or self.rotate.rotary.interleaved:
            return False
        has_floats = input.dtype is torch.float32
        return getattr(module, start.width) in WIDTHS and not (start.head_norms and has_floats)

    def _run_rotated(
        self, module: Any, norm: Norm, given: Any, stream: Stream, keywords: dict[str, Any]
    ) -> None:
        input, width = stream.value, getattr(module, self.start.width)
        if (layers := self._apart(module, given)) is None:
            return
        rotation, _ = self._rotation(module, input, norm.dtype, layers, keywords)
        if rotation is None or not can_rotate_outputs(input, norm, layers, rotation, width):
            return
        *heads, value = stream.keep_alias(rotated(input, norm, layers, rotation), 3)
        stream.projected, stream.heads, stream.is_rotated = [None, None, value], heads, True

    def decode(
        self, module: Any, norm: Norm | None, stream: Stream, keywords: dict[str, Any]
    ) -> bool:
        """Likewise, for a stream that `is_decoding`."""
        input, ending = stream.value, None
        layers = bare_layers_of([getattr(module, name) for name in self.names], input)
        layers = layers and self._apart(module, layers)
        if not layers or not can_fold(input, norm, layers):
            return False
        if self.start is not None:
            ending = self._rotating_ending(module, input, layers, keywords)
        if norm is None and ending is None:
            return False
        stream.projected = normed_linears(input, norm, layers, ending or Ending())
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
        rotation, norms = self._rotation(module, input, input.dtype, layers, keywords)
        if rotation is None or not all([can_join(*pair) for pair in norms]):
            return None
        if rotation.cos.size(0) == 1 and input.size(0) > 1:
            cos, sin = (a.expand(input.size(0), -1, -1) for a in rotation[:2])
            rotation = rotation._replace(cos=cos, sin=sin)
        width = getattr(module, self.start.width)
        return rotating(rotation, width) if can_rotate(input, rotation, layers, width) else None

    def _rotation(
        self, module: Any, input: Tensor, dtype: Any, layers: list[Layer], keywords: dict[str, Any]
    ) -> tuple[Rotation | None, list[Any]]:
        """For outputs of this dtype. Also each of its norms, with a stand-in for that's input."""
        start, rotary = self.start, self.rotate.rotary
        angles, width = keywords.get(start.angles), getattr(module, start.width)
        is_known = as_in_forward(module, rotary.is_in_use(module, self.rotate.binding.read()))
        if not (is_known and isinstance(angles, tuple) and len(angles) == 2 and input.dim() == 3):
            return None, []
        if not (names := start.head_norms or start.token_norms):
            like = input if dtype is input.dtype else input.new_empty(0, dtype=dtype)
            return rotary.rotation_for(like, width, *angles), []
        norms, like = [], input.new_empty((0, width), dtype=dtype)
        for name, layer in zip(names, layers, strict=False):
            if start.token_norms:
                like = like.new_empty((0, layer.weight.size(0)))
            norms.append((skippable_norm(getattr(module, name), like), like))
        first, second = norms[0][0], norms[1][0]
        plain = first and rotary.rotation_for(like, width, *angles, first.dtype)
        return with_norms(plain, first, second), norms


def opening_of(steps: list[Any], readers: Any, start: Start | None) -> Opening | None:
    """The stream holds one step's outputs, and one flag for its rotation."""
    firsts = [step for step in steps if isinstance(step, (SharedInput, Packed))]
    rotations = [step for step in steps if isinstance(step, Rotate)]
    if len(firsts) != 1:
        return None
    names = firsts[0].names if isinstance(firsts[0], SharedInput) else (firsts[0].name,)
    if names != readers:
        return None
    norms = [tuple(norm.name for norm in rotation.norms) for rotation in rotations]
    if start is not None and norms == [start.head_norms]:
        return Opening(names, rotations[0], start)
    return Opening(names, None, None) if len(names) > 1 else None
