"""Follows a model's logits through the source of its forward, and of what that hands them to.

They may be scaled, capped, flattened, given to `F.cross_entropy` and returned as the output's
logits. Any other use could tell a stand-in from a tensor, and raises `Unprovable`.
"""

import ast
import sys
import textwrap
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..guards import Child
from ..purity import Binding, Unprovable, binding_of
from ..source.reading import definition_of

_QUERIES = ("shape", "size", "dtype", "device")
_OPAQUE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.Global, ast.Yield)
_REPEATING = (ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass
class Assumptions:
    """What each call has to check."""

    bindings: list[Binding] = field(default_factory=list)
    loss_modules: list[Child] = field(default_factory=list)
    # What `loss_function` may be, if the logits go there.
    loss_functions: list[Any] = field(default_factory=list)
    reaches_loss: bool = False


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


class _Function:
    def __init__(self, function: Any, found: Assumptions) -> None:
        self.function, self.found = function, found
        self.name = getattr(function, "__qualname__", repr(function))
        if not isinstance(function, FunctionType) or hasattr(function, "__wrapped__"):
            raise Unprovable(f"its logits go to {self.name}, which cannot be followed")
        definition = definition_of(function)
        self.nodes = [node for statement in definition.body for node in ast.walk(statement)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        for node in self.nodes:
            if isinstance(node, _OPAQUE) or any(_is_name(node, n) for n in ("super", "locals")):
                self.refuse(node)
        self.followed: set[ast.AST] = set()

    def refuse(self, node: ast.AST) -> None:
        line = ast.unparse(node).splitlines()[0]
        raise Unprovable(f"{self.name} has `{textwrap.shorten(line, 70)}`")

    def outside_value(self, node: ast.AST) -> Any:
        """What a global such as `torch.tanh` is, or None. It has to stay so."""
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes, node = [node.attr, *attributes], node.value
        if not isinstance(node, ast.Name) or node.id not in self.function.__globals__:
            return None
        if node.id in self.function.__code__.co_varnames + self.function.__code__.co_freevars:
            return None
        self.found.bindings.append(binding_of(self.function, node.id, tuple(attributes)))
        return self.found.bindings[-1].value

    def follow_name(self, name: str, after: int = 0) -> None:
        """A name that is given the logits is taken to hold them from that line on."""
        for node in self.nodes:
            is_later = _is_name(node, name) and getattr(node, "lineno") > after  # noqa: B009
            if is_later and node not in self.followed:
                self.followed.add(node)
                if isinstance(node.ctx, ast.Load):  # type: ignore[attr-defined]
                    self.follow(node)
                elif isinstance(self.parents[node], ast.AugAssign):
                    self.refuse(self.parents[node])

    def follow(self, node: ast.AST) -> None:
        """`node` is an expression whose value is the logits."""
        ancestor = parent = self.parents[node]
        while ancestor in self.parents and not isinstance(ancestor, _REPEATING):
            ancestor = self.parents[ancestor]
        if isinstance(ancestor, _REPEATING):
            self.refuse(ancestor)
        match parent:
            case ast.Assign(targets=[ast.Name(id=name)]):
                self.follow_name(name, parent.end_lineno or 0)
            case ast.BinOp(op=ast.Mult()):
                self.follow(parent)
            case ast.BinOp(op=ast.Div()) if parent.left is node:
                self.follow(parent)
            case ast.Attribute(attr=query) if query in _QUERIES:
                pass
            case ast.Attribute(attr=method) if method in self.methods():
                self.follow_method(parent)
            case ast.Call(args=[first, *_]) if first is node:
                self.follow_argument(parent, 0)
            case ast.keyword(arg=str(keyword)):
                self.follow_argument(self.parents[parent], keyword)
            case _:
                self.follow_other(parent)

    def methods(self) -> tuple[str, ...]:
        return "view", "contiguous", "tanh", "float"

    def follow_other(self, use: ast.AST) -> None:
        self.refuse(use)

    def follow_method(self, method: ast.AST) -> None:
        call = self.parents[method]
        if not isinstance(call, ast.Call) or call.func is not method or call.keywords:
            self.refuse(call)
        self.follow(call)

    def follow_argument(self, call: Any, place: int | str) -> None:
        callee = self.outside_value(call.func)
        if callee is torch.tanh and place == 0 and not call.keywords:
            self.follow(call)
        elif isinstance(callee, FunctionType):
            _follow_into(callee, place, self.found)
        else:
            self.refuse(call)


def _follow_into(function: Any, place: int | str, found: Assumptions) -> None:
    """For a function that takes the logits, and returns a loss."""
    home = getattr(function, "__globals__", {}).get("__name__")
    if (home, function.__name__, place) == ("torch.nn.functional", "cross_entropy", 0):
        found.reaches_loss = True
        return
    if home not in ("transformers.loss.loss_utils", "torch.nn.modules.loss"):
        raise Unprovable(f"its logits go to {function.__qualname__}")
    source = _Function(function, found)
    source.follow_name(place if isinstance(place, str) else function.__code__.co_varnames[place])


class _Forward(_Function):
    """A module's forward, which gets a stand-in for `self` too, and the logits from a child."""

    def __init__(self, module: nn.Module, forward: Any, found: Assumptions, is_model: bool) -> None:
        super().__init__(forward, found)
        self.module, self.is_model = module, is_model
        self.self_name = forward.__code__.co_varnames[0]

    def follow_child(self, name: str) -> None:
        calls = []
        for node in filter(lambda node: _is_name(node, self.self_name), self.nodes):
            access = self.parents[node]
            if not isinstance(access, ast.Attribute) or not isinstance(access.ctx, ast.Load):
                return self.refuse(self.parents.get(access, access))
            use = self.parents[access]
            if access.attr == name and isinstance(use, ast.Call) and use.func is access:
                calls.append(use)
            elif access.attr == name and getattr(use, "attr", None) not in ("weight", "bias"):
                self.refuse(use)
        if len(calls) != 1:
            raise Unprovable(f"{self.name} does not call {name} exactly once")
        self.follow(calls[0])

    def methods(self) -> tuple[str, ...]:
        # Not `float`: the loss would then skip the copy, and so not depend on the output's logits.
        return "view", "contiguous", "tanh"

    def follow_other(self, use: ast.AST) -> None:
        if self.is_model and isinstance(use, ast.Tuple):
            self.follow_tuple(use)
        elif self.is_model or not isinstance(use, ast.Return):
            self.refuse(use)

    def follow_tuple(self, node: ast.AST) -> None:
        """One that holds the logits may be joined to others, and returned."""
        match parent := self.parents[node]:
            case ast.BinOp(op=ast.Add()) | ast.IfExp():
                self.follow_tuple(parent)
            case ast.Assign(targets=[ast.Name(id=name) as target]):
                for use in self.nodes:
                    if _is_name(use, name) and use is not target and use not in self.followed:
                        self.followed.add(use)
                        self.follow_tuple(use)
            case ast.Return():
                pass
            case _:
                self.refuse(parent)

    def follow_argument(self, call: Any, place: int | str) -> None:
        if place == "logits" and self.is_model and isinstance(self.parents[call], ast.Return):
            kind = self.outside_value(call.func)
            output = sys.modules["transformers.utils.generic"].ModelOutput
            if getattr(kind, "__post_init__", None) is not output.__post_init__:
                self.refuse(call)
        elif self.is_model and _is_name(getattr(call.func, "value", call), self.self_name):
            self.follow_into_attribute(call, place)
        elif isinstance(call.func, ast.Name) and self.is_new_loss_module(call.func.id):
            self.follow_into_loss_module(call, place)
        else:
            super().follow_argument(call, place)

    def follow_into_attribute(self, call: Any, place: int | str) -> None:
        name = call.func.attr
        if type(self.module._modules.get(name)) is nn.CrossEntropyLoss:
            kind = nn.CrossEntropyLoss
            self.found.loss_modules.append(Child(name, kind, kind.forward))
            self.follow_into_loss_module(call, place)
        elif name == "loss_function":
            # It is not read here, since that logs a warning for some models.
            losses = sys.modules["transformers.loss.loss_utils"]
            for function in (losses.ForCausalLMLoss, losses.ForMaskedLMLoss):
                _follow_into(function, place, self.found)
                self.found.loss_functions.append(function)
        else:
            self.refuse(call)

    def is_new_loss_module(self, name: str) -> bool:
        """Whether the variable only ever holds a CrossEntropyLoss that is made and called here."""
        for node in filter(lambda node: _is_name(node, name), self.nodes):
            match self.parents[node]:
                case ast.Assign(targets=[target], value=ast.Call(func=kind)) if target is node:
                    if self.outside_value(kind) is not nn.CrossEntropyLoss:
                        return False
                case ast.Call(func=callee) if callee is node:
                    pass
                case _:
                    return False
        code = self.function.__code__
        return name in code.co_varnames[code.co_argcount + code.co_kwonlyargcount :]

    def follow_into_loss_module(self, call: Any, place: int | str) -> None:
        if place != 0:
            self.refuse(call)
        _follow_into(nn.CrossEntropyLoss.forward, 1, self.found)


def _undecorated(forward: Any) -> Any:
    """Two of transformers' decorators are known to pass a stand-in through."""
    from transformers.utils.deprecation import deprecate_kwarg
    from transformers.utils.generic import can_return_tuple

    decorators = can_return_tuple, deprecate_kwarg("unused", version="0")
    harmless = [decorate(_is_name).__code__ for decorate in decorators]
    while hasattr(forward, "__wrapped__"):
        code = getattr(forward, "__code__", None)
        if code not in harmless:
            raise Unprovable(
                f"its forward has a decorator from {getattr(code, 'co_filename', '?')}"
            )
        forward = forward.__wrapped__
    return forward


def follow_logits(steps: list[tuple[nn.Module, Any, str]]) -> Assumptions:
    """Each step is a module, its forward, and the name of its child on the way to the head."""
    found = Assumptions()
    for depth, (module, forward, name) in enumerate(steps):
        _Forward(module, _undecorated(forward), found, is_model=depth == 0).follow_child(name)
    if not found.reaches_loss:
        raise Unprovable("its logits reach no cross-entropy")
    return found
