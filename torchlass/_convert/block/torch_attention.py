"""torch's own attention modules, whose projections go past their layers."""

import ast
import functools
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._ops.block.linears import linears
from ..._ops.linear import linear
from ..._runtime.routing import fallback_reason
from ..classes import is_converted_layer
from ..guards import Report
from ..source.patterns import fill, match
from .editor import Editor

_ATTENTION = F.multi_head_attention_forward


def _separate(*tensors: Any) -> tuple[Tensor, ...]:
    """Three inputs, their weights, and their biases."""
    return tuple(linear(*tensors[i::3]) for i in range(3))


def _packed(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    weights, biases = weight.chunk(3), (None,) * 3 if bias is None else bias.chunk(3)
    if q is k and k is v:
        return linears(q, weights, biases)
    if k is v:
        return linear(q, weights[0], biases[0]), *linears(k, weights[1:], biases[1:])
    return _separate(q, k, v, *weights, *biases)


@functools.cache
def _with_our_projections() -> Any:
    """torch's function, in which only these three names mean something else."""
    editor = Editor(None, _ATTENTION)  # type: ignore[arg-type]
    editor.steps = {"linear": linear, "_in_projection": _separate, "_in_projection_packed": _packed}
    return editor.compiled()


@dataclass(frozen=True)
class Projections:
    attend: Any

    def choose(self, function: Any, input: Tensor) -> Any:
        return function if function is not _ATTENTION or fallback_reason(input) else self.attend

    def report(self, owner: Any) -> Report:
        is_patched = F.multi_head_attention_forward is not _ATTENTION
        yield "its projections", "torch's attention is patched" if is_patched else None


@dataclass(frozen=True)
class FastPath:
    """In evaluation torch runs the whole module as one op. Inputs with no kernel still may."""

    def is_allowed(self, input: Tensor) -> bool:
        return fallback_reason(input) is not None

    def report(self, owner: Any) -> Report:
        yield from ()


class _Rewriter(ast.NodeTransformer):
    def __init__(self, editor: Editor) -> None:
        self.editor, self.input = editor, editor.parameters[1]

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if match("torch.backends.mha.get_fastpath_enabled()", node):
            return fill(f"X and {self.editor.add(FastPath())}.is_allowed({self.input})", X=node)
        if match("F.multi_head_attention_forward", node.func):
            step = self.editor.add(Projections(_with_our_projections()))
            node.func = fill(f"{step}.choose(X, {self.input})", X=node.func)
        return node


def use_own_projections(editor: Editor) -> None:
    """An encoder has no layer of its own, so it still nests padded inputs, and zeroes them."""
    is_torchs = editor.function.__globals__.get("__name__", "").startswith("torch.nn.modules.")
    has_layer = any(map(is_converted_layer, editor.module.children()))
    if is_torchs and has_layer and editor.definition.name == "forward":
        _Rewriter(editor).visit(editor.definition)
