"""Rewrites a module's forward, and the methods that it uses, so that they call fused steps.

Every other statement stays as the model has it, attention and its cache among them.
"""

import ast
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.fx import Proxy

from ..._runtime.recomputation import as_in_forward
from .. import sealing
from ..purity import Unprovable
from ..source.patterns import match
from ..wrapping import in_place_of
from . import attention_rules, residual_rules
from .editor import Editor, child_called, is_dead, names_in
from .inline import fuse_mlps
from .openings import opening_of
from .routers import use_own_linear
from .starts import start_of
from .summary import Block
from .torch_attention import use_own_projections
from .wrappers import is_checkpointing, rewrapped, unwrapped, with_wrappers_of

_OPAQUE = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.Lambda,
    ast.ClassDef,
    ast.Global,
    ast.Yield,
    ast.YieldFrom,
)
_SEEING_LOCALS = {"locals", "vars", "eval", "exec", "super"}


def _open(module: nn.Module, function: Any) -> Editor:
    editor = Editor(module, function)
    nodes = [node for statement in editor.body for node in ast.walk(statement)]
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    if (
        editor.parameters[:1] != ["self"]
        or "self" in names_in(editor.body, ast.Store)
        or any(isinstance(node, _OPAQUE) for node in nodes)
        or _SEEING_LOCALS & set(names_in(editor.body))
        or any(name.startswith("__") and not name.endswith("__") for name in attributes)
    ):
        raise Unprovable(f"its {editor.definition.name} is not plain enough to be followed")
    return editor


def _readers(editor: Editor) -> tuple[str, ...] | None:
    readers: list[str] = []
    for name in editor.parameters[1:2]:
        for statement in editor.body:
            nodes = list(ast.walk(statement))
            calls = [
                str(child_called(node)) for node in nodes if match(f"self.CHILD({name})", node)
            ]
            shapes = [
                node
                for node in nodes
                if match(f"{name}.shape", node) or match(f"{name}.size", node)
            ]
            if len(calls) + len(shapes) != names_in([statement], ast.Load).count(name):
                return None
            readers += calls
            if isinstance(statement, ast.Assign) and name in names_in(statement.targets, ast.Store):
                break
    return tuple(readers) or None


def _apply_rules(editor: Editor) -> None:
    for body in list(editor.bodies()):
        attention_rules.rotate(editor, body)
        attention_rules.share_inputs(editor, body)
        attention_rules.unpack_layers(editor, body)
    residual_rules.hand_over(editor)
    residual_rules.add_branches(editor)
    for body in list(editor.bodies()):
        fuse_mlps(editor, body)
    use_own_projections(editor)
    use_own_linear(editor)


def recognise_block(module: nn.Module, stock: type[nn.Module]) -> Block:
    """Its children must have been fused already. Raises `Unprovable` if it has no known step."""
    editor = _open(module, unwrapped(stock.forward))
    editors, readers = {"forward": editor}, _readers(editor)
    start = start_of(editor)
    for name in editor.function.__code__.co_names:
        method = inspect.getattr_static(stock, name, None)
        if name != "forward" and isinstance(method, FunctionType) and not hasattr(nn.Module, name):
            try:
                editors[name] = _open(module, method)
            except Unprovable:
                continue
    for each in editors.values():
        _apply_rules(each)
    if not any(each.steps for each in editors.values()):
        raise Unprovable("its forward is no MLP, attention or residual block of a known form")

    last, returns_tuple = attention_rules.end_in_layer(editor)
    opening = opening_of(list(editor.steps.values()), readers, start)
    editors = {name: each for name, each in editors.items() if each.steps or each is editor}
    originals = {name: getattr(stock, name) for name in editors}
    return Block(
        steps=tuple(step for each in editors.values() for step in each.steps_in_order()),
        leftovers=tuple(
            dict.fromkeys(left for each in editors.values() for left in each.leftovers)
        ),
        methods={
            name: with_wrappers_of(originals[name], each.compiled())
            for name, each in editors.items()
        },
        originals=tuple(originals.values()),
        input_name=next(iter(editor.parameters[1:]), None),
        readers=readers,
        opening=opening,
        last=last,
        returns_tuple=returns_tuple,
        is_closing=_is_closing(editor),
        is_checkpointed=is_checkpointing(stock.forward),
    )


def _is_closing(editor: Editor) -> bool:
    if editor.first_branch is None or len(editor.parameters) != 3:
        return False
    step, input, residual, start = editor.first_branch
    # The branch's first two statements must be the only ones to read the parameters.
    is_alone = all(is_dead(name, editor.body[2:]) for name in editor.parameters[1:])
    return (
        start == 0
        and step.is_layer
        and step.norm is None
        and [input, residual] == editor.parameters[1:]
        and is_alone
    )


def block_method(stock: type[nn.Module], block: Block, name: str = "forward") -> Callable[..., Any]:
    followed, rewritten = getattr(stock, name), block.methods[name]

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # torch.fx is to see the stock code.
        is_traced = args and isinstance(args[0], Proxy)
        if as_in_forward(self, getattr(stock, name) is followed) and not is_traced:
            return sealing.call(rewritten, self, *args, **kwargs)
        return getattr(stock, name)(self, *args, **kwargs)

    if is_checkpointing(followed):
        return functools.wraps(followed)(rewrapped(followed, functools.wraps(followed)(method)))
    return in_place_of(followed)(method)
