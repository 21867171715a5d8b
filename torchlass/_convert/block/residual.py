"""The steps that a rewritten block calls around a child, to keep sums out of separate passes."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_compiling

from ..._ops.block.decoding import is_decoding
from ..._ops.block.nodes import autocast_dtype
from ..._ops.block.norm import Norm
from ..._runtime.recomputation import as_in_forward
from ..._runtime.routing import is_plain
from ..fusion import Mlp
from ..guards import Report, is_hooked, is_idle, unhooked_fusion_of
from ..layers import base_of, is_layer, layer_obstacle
from ..norms import NormFusion, input_to_save, skippable_norm
from ..stream import STREAM, Stream, run_last_layer
from .mlp_openings import open_mlp
from .summary import Block


def _joining(module: Any) -> Mlp | Block | None:
    """The fusion of a child that can be given the stream."""
    fusion = unhooked_fusion_of(module)
    can_join = isinstance(fusion, Mlp) or (isinstance(fusion, Block) and not fusion.is_checkpointed)
    if not as_in_forward(module, can_join):
        return None
    found: Mlp | Block = type(module)._fusion
    return found


def _may_open(fusion: Mlp | Block) -> bool:
    """A quick look, for when it is not decoding. A compiler gets an MLP's norm apart."""
    return not is_compiling() if isinstance(fusion, Mlp) else fusion.opening is not None


@dataclass(frozen=True)
class Branch:
    """`stream + later(main(norm(stream)))`. Without a norm, `main` may be given anything."""

    norm: str | None
    main: str
    later: tuple[str, ...]
    # How `main` gets its input, and whether its result is the first item of what it returns.
    keyword: str | None
    unpacks: bool
    is_layer: bool

    def enter(self, owner: Any, stream: Stream) -> Any:
        if stream.skips_norm:
            return stream.value
        return self._normed(owner, stream, self._norm_of_stream(owner, stream))

    def _norm_of(self, owner: Any, input: Any) -> Norm | None:
        return skippable_norm(getattr(owner, str(self.norm)), input)

    def _norm_of_stream(self, owner: Any, stream: Stream) -> Norm | None:
        """If it has a kernel. The stream's value is then one that a node may save."""
        norm = self._norm_of(owner, stream.value)
        if norm is None or not norm.has_kernel(stream.value):
            return None
        stream.value = input_to_save(getattr(owner, str(self.norm)), norm, stream.value)
        return norm

    def _normed(self, owner: Any, stream: Stream, norm: Norm | None) -> Any:
        input = stream.value
        if norm is None:
            return getattr(owner, str(self.norm))(input)
        autocast = autocast_dtype(input)
        if autocast is not None and norm.dtype is torch.float32:
            main = getattr(owner, self.main)
            fusion = _joining(main)
            if as_in_forward(owner, fusion is not None and self._only_projects(fusion, main)):
                norm = norm._replace(dtype=autocast)
        output, stream.value = norm.fork(input)
        return output

    def _only_projects(self, fusion: Mlp | Block, main: Any) -> bool:
        """Whether nothing could tell that its input was cast early."""
        return self.keyword in (None, fusion.input_name) and fusion.only_projects(main)

    def callee(self, owner: Any, stream: Stream) -> Any:
        main = getattr(owner, self.main)
        later = [getattr(owner, name) for name in self.later]
        if self.is_layer:
            stream.wants_sum = True
            return lambda input: run_last_layer(main, input, stream, later)
        fusion = _joining(main)
        if fusion is None:
            return main
        is_last = not later or as_in_forward(owner, all(map(is_idle, later)))
        stream.wants_sum = is_last and fusion.returns_tuple == self.unpacks
        is_open = is_plain(stream.value)
        decodes = is_open and is_decoding(stream.value)
        if self.norm and (decodes or (is_open and _may_open(fusion))):
            stream.skips_norm = True
            return functools.partial(self._open, owner, main, stream)
        return functools.partial(main, **{STREAM: stream})

    def _open(self, owner: Any, main: Any, stream: Stream, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `main`, whose input has not been through the norm yet."""
        fusion, norm = type(main)._fusion, self._norm_of_stream(owner, stream)
        if norm is not None and self.keyword in (None, fusion.input_name):
            if isinstance(fusion, Block):
                if fusion.opening is not None and fusion.opening.run(main, norm, stream, kwargs):
                    return main(*args, **kwargs, **{STREAM: stream})
            elif (
                len(args) + len(kwargs) == 1
                and (output := open_mlp(fusion, main, norm, stream)) is not None
            ):
                return output
        input = self._normed(owner, stream, norm)
        if self.keyword is None:
            return main(input, *args[1:], **kwargs, **{STREAM: stream})
        return main(**kwargs | {self.keyword: input, STREAM: stream})

    def leave(self, owner: Any, stream: Stream, output: Any) -> Any:
        if stream.is_added:
            return output
        modules, residual = [getattr(owner, name) for name in self.later], stream.value
        for module in modules[:-1]:
            output = module(output)
        if modules:
            norm = skippable_norm(modules[-1], output)
            if norm is not None and norm.has_kernel(output, residual):
                dtype = torch.promote_types(norm.dtype, residual.dtype)
                output = input_to_save(modules[-1], norm, output)
                return norm._replace(dtype=dtype).run(output, residual)
            output = modules[-1](output)
        return residual + output

    def report(self, owner: Any) -> Report:
        main = getattr(owner, self.main)
        fusion = unhooked_fusion_of(main)
        busy = [name for name in self.later if not is_idle(getattr(owner, name))]
        if (
            busy
            and busy[-1] == self.later[-1]
            and isinstance(unhooked_fusion_of(getattr(owner, busy[-1])), NormFusion)
        ):
            yield f"the residual in {busy[-1]}", None
            return
        obstacle: str | None
        if busy:
            obstacle = f"{busy[0]} comes between"
        elif is_layer(base_of(main)):
            obstacle = (why := layer_obstacle(main)) and f"{self.main} {why}"
        elif isinstance(fusion, (Mlp, Block)):
            obstacle = fusion.sum_obstacle(main)
        else:
            obstacle = f"{self.main} is {'hooked' if is_hooked(main) else 'not fused'}"
        yield f"the residual in {self.main}", obstacle


@dataclass(frozen=True)
class Handover:
    """BERT's `second(first(stream), stream)`, where the second child adds the two."""

    first: str
    second: str
    # Whether the first gets nothing but the stream, and returns one tensor.
    is_plain: bool

    def callee(self, owner: Any, stream: Stream) -> Any:
        first = getattr(owner, self.first)
        fusion, closing = _joining(first), _joining(getattr(owner, self.second))
        if fusion is None or not (isinstance(closing, Block) and closing.is_closing):
            return first
        if isinstance(fusion, Mlp) and self.is_plain:
            return lambda input: fusion.pending(first, input) or first(input)
        return functools.partial(first, **{STREAM: stream})

    def report(self, owner: Any) -> Report:
        hooked = [name for name in (self.first, self.second) if is_hooked(getattr(owner, name))]
        yield f"{self.first} with {self.second}", f"{hooked[0]} is hooked" if hooked else None
