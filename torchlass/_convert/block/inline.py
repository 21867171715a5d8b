"""MLPs whose layers sit directly in a larger forward, as in BART, or in a list, as in diffusers."""

import ast
import copy
import functools
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from ..._runtime.recomputation import as_in_forward
from ..fusion import Mlp
from ..guards import Report, fusion_of, is_idle, unhooked_fusion_of
from ..layers import is_fusable_layer, layer_obstacle
from ..purity import Unprovable
from ..recognition import recognise_mlp
from ..source.patterns import fill, match, name_of
from ..stream import run_last_layer
from .editor import Body, Editor, child_called, names_in


@dataclass(frozen=True)
class InlineMlp:
    mlp: Mlp
    # Takes over while functional dropout comes between the layers.
    inner: "InlineMlp | None"

    def run(self, owner: Any, input: Any) -> Any:
        """None, with nothing run, if the expression has to be evaluated as it stands."""
        return self.mlp.run(owner, input, None)

    def report(self, owner: Any) -> Report:
        is_taken_over = self.inner is not None and self.mlp.current(owner) is None
        yield from (self.inner if self.inner and is_taken_over else self.mlp).report(owner)


@dataclass(frozen=True)
class ListedMlp:
    """A list of modules that are called in turn. The first is a hidden layer."""

    name: str

    def _parts(self, owner: Any) -> tuple[Any, Any, list[Any]] | None:
        """That one, the layer after its dropout, and the rest."""
        modules = list(getattr(owner, self.name))
        is_whole = (
            len(modules) >= 3
            and isinstance(unhooked_fusion_of(modules[0]), Mlp)
            and is_idle(modules[1])
            and layer_obstacle(modules[2]) is None
        )
        return (modules[0], modules[2], modules[3:]) if as_in_forward(owner, is_whole) else None

    def modules(self, owner: Any) -> Any:
        parts = self._parts(owner)
        if parts is None:
            return getattr(owner, self.name)
        first, last, rest = parts

        def mlp(input: Any) -> Any:
            hidden = type(first)._fusion.pending(first, input) or first(input)
            return run_last_layer(last, hidden, None, ())

        return [mlp, *rest]

    def report(self, owner: Any) -> Report:
        obstacle = None if self._parts(owner) else "dropout is active, or a part is hooked"
        yield f"{self.name}.0 with {self.name}.2", obstacle


@functools.cache
def _as_forward(original: FunctionType, input: str, expression: str) -> Any:
    """Cached, since equal blocks share a class only if their traces name the same function."""
    return eval(f"lambda self, {input}: {expression}", original.__globals__)


def _calls_a_layer(editor: Editor, node: ast.AST) -> bool:
    return any(editor.is_layer(child_called(part)) for part in ast.walk(node))


def _recognise(editor: Editor, node: ast.AST) -> tuple[Mlp, str] | None:
    """The MLP that an expression of one variable is, and that variable."""
    if not isinstance(node, ast.Call) or not any(_calls_a_layer(editor, a) for a in node.args):
        return None
    code = editor.function.__code__
    outer = {*code.co_freevars, *editor.steps}
    own = {*code.co_varnames, *code.co_cellvars, *names_in(editor.body, ast.Store)} - {"self"}
    names = set(names_in([node]))
    if len(names & own) != 1 or names & outer or names_in([node], ast.Store):
        return None
    (input,) = names & own
    try:
        forward = _as_forward(editor.function, input, ast.unparse(node))
        return recognise_mlp(editor.module, forward), input
    except Unprovable:
        return None


def _guarded(editor: Editor, step: str, input: str, original: ast.AST) -> Any:
    result = editor.temporary()
    pattern = f"{result} if ({result} := {step}.run(self, {input})) is not None else X"
    return fill(pattern, X=original)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, editor: Editor) -> None:
        self.editor, self.found = editor, list[InlineMlp]()

    def visit_Call(self, node: ast.Call) -> Any:
        recognised = _recognise(self.editor, node)
        if recognised is None:
            return self.generic_visit(node)
        mlp, input = recognised
        inside = _Rewriter(self.editor)
        if len(mlp.fusions) == 1 and "dropout(" in ast.unparse(node):
            # It may hold in evaluation alone.
            inside.generic_visit(node)
        self.found.append(InlineMlp(mlp, next(iter(inside.found), None)))
        self.editor.unreported += inside.found
        return _guarded(self.editor, self.editor.add(self.found[-1]), input, node)

    # A comprehension's variables are not the function's.
    def visit_ListComp(self, node: ast.AST) -> ast.AST:
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp


def _fold(editor: Editor, body: Body, start: int) -> None:
    """Makes one statement of `h = layer(x); h = act(h); h = layer(h)`, if that is an MLP."""
    first = match("H = VALUE", body[start])
    if not (first and (name := name_of(first["H"])) and _calls_a_layer(editor, first["VALUE"])):
        return
    value = first["VALUE"]
    for end, statement in enumerate(body[start + 1 :], start + 2):
        following = match(f"{name} = CALL", statement)
        call = copy.deepcopy(following["CALL"]) if following else None
        if not isinstance(call, ast.Call) or names_in([call]).count(name) != 1:
            return
        if name_of(next(iter(call.args), None)) != name:
            return
        call.args[0], value = value, call
        if editor.is_layer(child_called(value)):
            if _recognise(editor, value):
                editor.replace(body, start, end, [fill(f"{name} = X", X=value)])
            return


def _fuse_list(editor: Editor, statement: ast.stmt) -> None:
    found = match("for M in self.LIST: H = M(H)", statement)
    modules = editor.child(found["LIST"]) if found else None
    if not found or type(modules) is not nn.ModuleList or len(modules) < 3:
        return
    first = fusion_of(modules[0])
    is_unseen = names_in(editor.body).count(name_of(found["M"]) or "") == 2
    is_hidden = isinstance(first, Mlp) and not any(f.before or f.after for f in first.fusions)
    if isinstance(statement, ast.For) and is_unseen and is_hidden and is_fusable_layer(modules[2]):
        statement.iter = fill(f"{editor.add(ListedMlp(found['LIST']))}.modules(self)")


def fuse_mlps(editor: Editor, body: Body) -> None:
    for index, statement in enumerate(body):
        _fuse_list(editor, statement)
        _fold(editor, body, index)
        if isinstance(body[index], (ast.Assign, ast.Return)):
            _Rewriter(editor).visit(body[index])
