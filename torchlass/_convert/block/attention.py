"""The steps that a rewritten attention forward calls. Each falls back on the code it replaced."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._ops.block.encoded import project
from ..._ops.block.layers import Layer
from ..._ops.block.nodes import is_recorded
from ..._ops.block.norm import Norm
from ..._ops.block.rope import MAX_HEAD_WIDTH, Rotation
from ..._runtime.ownership import private
from ..._runtime.recomputation import as_in_forward
from ..guards import Report, unhooked_fusion_of
from ..layers import layers_of, obstacle_among
from ..norms import NormFusion, skippable_norm
from ..purity import Binding
from ..stream import Stream, run_first_layers, run_last_layer
from .rotations import RotaryFunction


@dataclass(frozen=True)
class SharedInput:
    """Two or three layers that are called on one tensor."""

    names: tuple[str, ...]

    def run(self, owner: Any, input: Any, stream: Stream | None) -> Any:
        if stream is not None and stream.projected is not None:
            return stream.take_projected()
        modules = [getattr(owner, name) for name in self.names]
        layers = layers_of(modules, input)
        return (
            run_first_layers(input, layers, stream)
            if layers
            else [module(input) for module in modules]
        )

    def report(self, owner: Any) -> Report:
        yield f"one GEMM of {', '.join(self.names)}", obstacle_among(owner, self.names)


@dataclass(frozen=True)
class Packed:
    """A layer whose output is cut in three. Its parts get their gradients with no `cat`."""

    name: str

    def _run(self, owner: Any, input: Any, stream: Stream | None, cuts: Any) -> Any:
        """A list of the parts if `cuts` finds two places, and otherwise the whole output."""
        module = getattr(owner, self.name)
        layers = layers_of([module], input)
        if layers is None:
            return module(input)
        layer: Layer = layers[0]
        width = layer.weight.size(0)
        first, second = cuts(width)
        # An adapter's dropout would be drawn once, but its gradient taken three times.
        is_worthwhile = layer.dropped is None and is_recorded((input, *layer[:-1]))
        if is_worthwhile and 0 < first < second < width:
            return list(
                run_first_layers(input, layer.rows([first, second - first, width - second]), stream)
            )
        return project(input, layers)[0]

    def split(self, owner: Any, input: Any, stream: Stream | None, size: Any, dim: int) -> Any:
        def cuts(width: int) -> tuple[int, int]:
            is_in_thirds = isinstance(size, int) and 3 * size == width
            return (size, 2 * size) if is_in_thirds and dim in (-1, input.dim() - 1) else (0, 0)

        output = self._run(owner, input, stream, cuts)
        return output if isinstance(output, list) else output.split(size, dim)

    def slices(self, owner: Any, input: Any, stream: Stream | None, first: int, second: int) -> Any:
        if stream is not None and stream.projected is not None:
            return stream.take_projected()
        output = self._run(owner, input, stream, lambda _: (first, second))
        if isinstance(output, list):
            return output
        return output[..., :first], output[..., first:second], output[..., second:]

    def heads(self, owner: Any, input: Any, stream: Stream | None, *shape: int) -> Any:
        """timm's form. `shape` is batch, tokens, heads and their width."""

        def cuts(width: int) -> tuple[int, int]:
            is_by_token = input.shape[:-1] == shape[:2] and width % 3 == 0
            return (width // 3, 2 * width // 3) if is_by_token else (0, 0)

        output = self._run(owner, input, stream, cuts)
        if isinstance(output, list):
            return [part.reshape(shape).transpose(1, 2) for part in output]
        return output.reshape(*shape[:2], 3, *shape[2:]).permute(2, 0, 3, 1, 4).unbind(0)

    def report(self, owner: Any) -> Report:
        yield f"{self.name} in three parts", obstacle_among(owner, [self.name])


@dataclass(frozen=True)
class HeadNorm:
    name: str
    # Whether the model applies it with each token's heads together, and transposes afterwards.
    is_by_token: bool

    def call(self, owner: Any, heads: Tensor) -> Any:
        module = getattr(owner, self.name)
        return module(heads.transpose(1, 2)).transpose(1, 2) if self.is_by_token else module(heads)


def with_norms(plain: Rotation | None, first: Norm | None, second: Norm | None) -> Rotation | None:
    """If the queries' norm and the keys' are RMSNorms that differ only in their weights."""
    if plain is None or first is None or second is None or first[2:] != second[2:] or first.centers:
        return None
    for norm in (first, second):
        if norm.weight is None or norm.bias is not None:
            return None
    norms = first.weight, second.weight, first.eps, first.weight_offset
    return Rotation(plain.cos, plain.sin, *norms, plain.interleaved, plain.dtype)


@dataclass(frozen=True)
class Rotate:
    """The rotary function, after the norms of the queries' and the keys' heads if there are any."""

    rotary: RotaryFunction
    binding: Binding
    norms: tuple[HeadNorm, ...]

    def run(self, owner: Any, stream: Stream | None, function: Any, *tensors: Any) -> Any:
        query, key, cos, sin = tensors
        if stream is not None and stream.is_rotated:
            return query, key
        is_known = as_in_forward(owner, self.rotary.is_in_use(owner, function))
        if self.norms:
            if is_known and (rotated := self._with_norms(owner, query, key, cos, sin)):
                return rotated
            query, key = self.norms[0].call(owner, query), self.norms[1].call(owner, key)
        rotation = self.rotary.rotation_of(query, cos, sin) if is_known else None
        if rotation is not None and rotation.has_kernel(query, key):
            return rotation.run(query, key)
        return function(query, key, cos, sin)

    def _with_norms(self, owner: Any, query: Any, key: Any, cos: Any, sin: Any) -> Any:
        first = skippable_norm(getattr(owner, self.norms[0].name), query)
        second = skippable_norm(getattr(owner, self.norms[1].name), key)
        plain = first and self.rotary.rotation_of(query, cos, sin, first.dtype)
        rotation = with_norms(plain, first, second)
        if not (rotation and rotation.has_kernel(query, key)):
            return None
        return rotation.run(private(query), private(key))

    def report(self, owner: Any) -> Report:
        obstacle = None
        if not self.rotary.is_in_use(owner, self.binding.read()):
            obstacle = f"{self.binding} has been replaced"
        elif (width := getattr(owner, "head_dim", 16)) % 8 or width > MAX_HEAD_WIDTH:
            obstacle = f"a head's width is not a multiple of 8, up to {MAX_HEAD_WIDTH}"
        names = [norm.name for norm in self.norms]
        called = [
            n for n in names if not isinstance(unhooked_fusion_of(getattr(owner, n)), NormFusion)
        ]
        yield "RoPE", obstacle
        if names:
            yield (
                f"{', '.join(names)} in RoPE",
                f"{called[0]} is hooked or unknown" if called else obstacle,
            )


@dataclass(frozen=True)
class LastLayer:
    """The layer whose output is returned, perhaps through dropout. Its parent reports on it."""

    name: str
    later: tuple[str, ...]

    def run(self, owner: Any, input: Any, stream: Stream | None) -> Any:
        later = [getattr(owner, name) for name in self.later]
        output = run_last_layer(getattr(owner, self.name), input, stream, later)
        if stream is None or not stream.is_added:
            for module in later:
                output = module(output)
        return output

    def report(self, owner: Any) -> Report:
        return iter(())
