"""The router of a mixture of experts, whose GEMM is a call of `F.linear` and not a layer."""

import ast
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import nn

from ..._ops.linear import linear
from ..._runtime.internals import stock_linear
from ..guards import Report
from ..source.patterns import fill, match
from ..source.reading import names_used_by
from .editor import Editor


def may_be_a_router(module: nn.Module) -> bool:
    return not module._modules and "top_k" in vars(module) and "linear" in names_used_by(module)


@dataclass(frozen=True)
class Scores:
    def choose(self, function: Any) -> Any:
        return linear if function is stock_linear else function

    def report(self, owner: Any) -> Report:
        yield "a router's GEMM", None if F.linear is stock_linear else "F.linear is patched"


def use_own_linear(editor: Editor) -> None:
    if not may_be_a_router(editor.module):
        return
    for node in list(ast.walk(editor.definition)):
        if isinstance(node, ast.Call) and match("MODULE.linear", node.func):
            node.func = fill(f"{editor.add(Scores())}.choose(X)", X=node.func)
