"""A diffusion transformer's norm, whose weight and bias are computed from its conditioning."""

from dataclasses import dataclass
from typing import Any

import torch

from ..._ops.block.norm import Norm, as_vector_for, has_rows
from ..._runtime.routing import KERNEL_DTYPES, fallback_reason
from ..graph import Node, fuse
from ..patterns import followers, match
from ..read.reader import Graph
from ..site import Launch, Site
from .dtypes import Sources, Typing, widest, without_cast
from .norm import Normalize

# N is the norm's result, A the scale and B the shift. Each form maps to what it adds to A.
_FORMS = {"N * (1 + A) + B": 1.0, "N * A + B": 0.0}
# The most nodes after the norm: the product and the sum, with a cast before, between and after.
_MOST_STEPS = 5


@dataclass(frozen=True)
class Modulate:
    """Its inputs are the norm's input, the scale and the shift."""

    norm: Normalize
    offset: float
    sources: Sources
    copies_input: bool = False
    saved_inputs = 3
    is_shortcut = True

    def __str__(self) -> str:
        return f"the scale and shift inside that {self.norm.form}"

    def resolve(self, site: Site) -> Launch:
        facts, form, forks = self.norm.form.facts(site), self.norm.form, self.norm.forks
        site.require_kernels(site.autocast or site.usual_dtype)
        settings, copies = (form.eps, self.offset, form.centers), self.copies_input
        dtypes = {
            (given, scale, shift): widest(self.sources, dict(X=given, N=normed, A=scale, B=shift))
            for given, normed in facts.dtypes.items()
            for scale in KERNEL_DTYPES
            for shift in KERNEL_DTYPES
        }

        def run(input: Any, scale: Any, shift: Any) -> Any:
            if fallback_reason(input, scale, shift) or not has_rows(input):
                return None
            dtype = dtypes.get((input.dtype, scale.dtype, shift.dtype))
            scale, shift = as_vector_for(input, scale), as_vector_for(input, shift)
            if dtype is None or scale is None or shift is None:
                return None
            if scale.numel() != shift.numel() or not facts.has_width_of(input):
                return None
            if scale.shape != shift.shape:
                shift = shift.reshape(scale.shape)
            if copies and torch.is_grad_enabled():
                scale, shift = scale.clone(), shift.clone()
                input = input if input.dtype in facts.saved_dtypes else input.clone()
            norm = Norm(scale, shift, *settings, dtype)
            return norm.fork(input) if forks else (norm.run(input),)

        return Launch(run, ["{0}", "{1}", "{2}"], str(self))


def _take(node: Node, norm: Node, graph: Graph) -> bool:
    (input,), (normed, *alias) = norm.inputs, norm.outputs
    for pattern, offset in _FORMS.items():
        found = match(pattern, node.output, graph.seen, without_cast, N=normed)
        if found is None or found["A"].known or found["B"].known:
            continue
        typing = Typing({"X": input, **{name: found[name] for name in "NAB"}}, graph.seen)
        step = Modulate(norm.step, offset, typing.sources_of(node.output))
        inputs = [input, found["A"], found["B"]]
        if typing.is_understood and fuse(step, inputs, [node.output, *alias]):
            return True
    return False


def join_modulations(graph: Graph) -> None:
    for norm in graph.body.steps(Normalize):
        step = norm.step
        if not (step.form.weight or step.form.bias or step.has_residual):
            # From the end, so that it takes in the last cast.
            any(
                _take(node, norm, graph)
                for node in reversed([*followers(norm.output, _MOST_STEPS)])
            )
