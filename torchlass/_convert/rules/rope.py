"""The rotation of queries and keys, with the RMSNorms of their heads if those come just before."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..._ops.block.rope import Rotation
from ..._ops.decoding import Unrotated, this_thread
from ..._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES
from ..assumptions import Obstacle
from ..graph import Node, Value, fuse
from ..patterns import is_same, match
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import Sources, Typing, widest, without_cast
from .norm import Normalize, NormForm


class RotationForm(NamedTuple):
    # Whether it may leave a head's last columns alone.
    is_partial: bool
    interleaved: bool
    # Whether it takes the first half of the angles, and uses each twice in a row.
    repeats_angles: bool


def _pattern(form: RotationForm) -> str:
    """X is `[batch, heads, positions, width]`, and the angles C and S have no heads."""
    cos, sin = "unsqueeze(C, dim=1)", "unsqueeze(S, dim=1)"
    if form.repeats_angles:
        cos, sin = (
            f"repeat_interleave({a}[..., :{a}.shape[-1] // 2], 2, dim=-1)" for a in (cos, sin)
        )
    x = f"X[..., :{cos}.shape[-1]]" if form.is_partial else "X"
    if form.interleaved:
        turned = f"flatten(stack((-{x}[..., 1::2], {x}[..., 0::2]), dim=-1), -2)"
    else:
        turned = f"cat((-{x}[..., {x}.shape[-1] // 2:], {x}[..., :{x}.shape[-1] // 2]), dim=-1)"
    rotated = f"{x} * {cos} + {turned} * {sin}"
    return f"cat(({rotated}, X[..., {cos}.shape[-1]:]), dim=-1)" if form.is_partial else rotated


_FORMS = {
    form: list(dict.fromkeys([_pattern(form), _pattern(form).replace("0::2", "::2")]))
    for form in itertools.starmap(RotationForm, itertools.product((True, False), repeat=3))
}


def repeated(angles: Any) -> Any:
    return angles[..., : angles.size(-1) // 2].repeat_interleave(2, -1)


@dataclass(frozen=True)
class Rotate:
    """Its inputs are the queries, the keys, and the cosines and sines."""

    form: RotationForm
    sources: Sources
    norms: tuple[NormForm, ...] = ()
    # Whether the norms are given each token's heads together, which are transposed afterwards.
    is_by_token: bool = False
    copies_input: bool = False
    # Whether only the cache and attention see its results, so that decoding may leave it to them.
    may_wait: bool = False

    def __str__(self) -> str:
        return "RoPE" + " with its heads' norms" * bool(self.norms)

    def dtypes(self, site: Site) -> dict[tuple[torch.dtype, torch.dtype], torch.dtype]:
        """The results', for each of the queries' and the angles'."""
        normed = {dtype: dtype for dtype in KERNEL_DTYPES}
        if self.norms:
            normed, others = (norm.facts(site).dtypes for norm in self.norms)
            if normed != others or self.norms[0].facts(site).width is None:
                raise Obstacle("its heads' norms differ in their dtypes")
        return {
            # Attention would cast them to autocast's dtype anyway.
            (given, angles): given
            if given is site.autocast
            else widest(self.sources, {"X": dtype, "C": angles, "S": angles})
            for given, dtype in normed.items()
            for angles in KERNEL_DTYPES
        }

    def resolve(self, site: Site) -> Launch:
        if (device := site.device) is None:
            raise Obstacle("it has no weight to tell its device by")
        site.require_kernels(site.autocast or site.usual_dtype)
        dtypes, form, is_by_token = self.dtypes(site), self.form, self.is_by_token
        settings = *(self.norms[0].settings[:2] if self.norms else (0.0, 0.0)), form.interleaved
        copies, may_wait = self.copies_input, self.may_wait

        def run(query: Any, key: Any, cos: Any, sin: Any, *weights: Any) -> Any:
            for tensor in (query, key, cos, sin):
                if type(tensor) not in PLAIN_TYPES or tensor.is_nested or tensor.dim() < 3:
                    return None
            dtype = dtypes.get((query.dtype, cos.dtype))
            if dtype is None or query.device != device or sin.dtype is not cos.dtype:
                return None
            if not form.is_partial and cos.shape[-1] != query.shape[-1]:
                return None
            if is_by_token:
                query, key = query.transpose(1, 2), key.transpose(1, 2)
            if form.repeats_angles:
                cos, sin = repeated(cos), repeated(sin)
            rotation = tuple.__new__(Rotation, (cos, sin, *weights, *settings, dtype))
            if not rotation.fits(query, key):
                return None
            if may_wait and this_thread.is_decoding:
                return Unrotated(query, rotation), Unrotated(key, rotation)
            if copies and torch.is_grad_enabled():
                query, key = query.clone(), key.clone()
            return rotation.run(query, key)

        weights = [str(norm.weight) for norm in self.norms] or ["None", "None"]
        return Launch(run, ["{0}", "{1}", "{2}", "{3}", *weights], str(self))


class _Half(NamedTuple):
    """The rotation of the queries, or of the keys."""

    result: Value
    heads: Value
    cos: Value
    sin: Value
    step: Rotate


def _half(node: Node, graph: Graph) -> _Half | None:
    for form, patterns in _FORMS.items():
        if found := match(patterns, node.output, graph.seen, without_cast):
            typing = Typing({name: found[name] for name in "XCS"}, graph.seen)
            step = Rotate(form, typing.sources_of(node.output))
            if typing.is_understood:
                return _Half(node.output, found["X"], found["C"], found["S"], step)
    return None


def _join_norms(node: Node, graph: Graph) -> None:
    found = [match("transpose(X, 1, 2)", heads, graph.seen) for heads in node.inputs[:2]]
    normed = [each["X"] for each in found if each] if all(found) else node.inputs[:2]
    makers = [
        value.node for value in normed if value.node and isinstance(value.node.step, Normalize)
    ]
    forms = tuple(maker.step.form for maker in makers)
    if len(forms) < 2 or forms[0].settings != forms[1].settings or forms[0].centers:
        return
    if all(form.weight and not form.bias for form in forms):
        step = replace(node.step, norms=forms, is_by_token=all(found))
        fuse(step, [*(maker.inputs[0] for maker in makers), *node.inputs[2:]], node.outputs)


def _are_a_pair(query: _Half, key: _Half) -> bool:
    """Whether they rotate different heads in the same way, and no step has taken the keys yet."""
    maker = key.result.node
    return (
        maker is not None
        and maker.step is None
        and maker.outermost is maker
        and key.step == query.step
        and is_same(key.cos, query.cos)
        and is_same(key.sin, query.sin)
        and not is_same(query.heads, key.heads)
    )


def find_rotations(graph: Graph) -> None:
    later: list[_Half] = []
    # From the end, so that a rotation takes in its last cast, and a partial one is found whole.
    for node in graph.body.formulas():
        if (query := _half(node, graph)) is None:
            continue
        for key in later:
            inputs = [query.heads, key.heads, query.cos, query.sin]
            results = [query.result, key.result]
            if _are_a_pair(query, key) and (fused := fuse(query.step, inputs, results)):
                _join_norms(fused, graph)
                break
        else:
            later.append(query)
