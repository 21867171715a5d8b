"""Finds the loop over a stack's blocks, and gives its forward a way around that loop."""

import ast
import copy
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from ..assumptions import Obstacle
from ..read.source import codes_in, definition_of
from ..registry import LIBRARIES
from ..wrapping import rewrapped

# The calls are listed only if they may be packed. Otherwise the model's own loop runs.
_DETOUR = """
def _torchlass_calls():
    pass
_torchlass_hidden = _torchlass_run({module}, {hidden}, lambda: [*_torchlass_calls()])
if _torchlass_hidden is None:
    pass
else:
    {hidden} = _torchlass_hidden
"""
_ITERATING = {"enumerate", "zip"}


class Call(NamedTuple):
    """A block, and its arguments after the hidden states."""

    block: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _call(block: Any, /, *args: Any, **kwargs: Any) -> Call:
    return Call(block, args, kwargs)


def _names_in(*nodes: ast.AST) -> list[str]:
    return [part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)]


def _only_looks_up(*nodes: ast.AST) -> bool:
    kinds = ast.Call, ast.NamedExpr, ast.Starred
    return not any(isinstance(part, kinds) for node in nodes for part in ast.walk(node))


def _draws(node: ast.AST) -> bool:
    return ast.unparse(node) == "torch.rand([])"


def _only_prepares(body: list[ast.stmt], unset: set[str]) -> bool:
    """Whether it only looks up a call's arguments, or skips the call, as layerdrop does.

    `unset` has the loop's variables, which must not carry a value into it. Each assignment takes
    one out.
    """
    for statement in body:
        match statement:
            case ast.Assign([ast.Name(name)], value) if _only_looks_up(value) or _draws(value):
                if not unset.isdisjoint(_names_in(value)):
                    return False
                unset.discard(name)
            case ast.If(test, inner, []) if _only_looks_up(test):
                if not (unset.isdisjoint(_names_in(test)) and _only_prepares(inner, set(unset))):
                    return False
            case ast.Continue():
                pass
            case _:
                return False
    return True


def _assigned(*nodes: ast.AST) -> set[str]:
    names = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _without_unwrapping(body: list[ast.stmt]) -> list[ast.stmt]:
    """Drops a last `x = out[0] if isinstance(out, tuple) else out`: `out` is a tensor if packed."""
    match body:
        case [*others, ast.Assign([ast.Name(out)], call), ast.Assign([target], value)] if (
            ast.unparse(value) == f"{out}[0] if isinstance({out}, tuple) else {out}"
        ):
            return [*others, ast.Assign([target], call)]
    return body


def _detour(loop: ast.For, later: list[ast.stmt], module: str) -> list[ast.stmt] | None:
    """The statements that replace the loop, and first offer its calls to `_torchlass_run`.

    It returns None unless the loop is `for block in self.blocks: x = block(x, ...)`, with other
    arguments that are just looked up. Only the blocks then see the hidden states.
    """
    *before, last = _without_unwrapping(loop.body)
    match last:
        case ast.Assign(
            [ast.Name(hidden)], ast.Call(ast.Name(block), [ast.Name(given), *args], named)
        ) if given == hidden and not loop.orelse:
            pass
        case _:
            return None
    unset = _assigned(*loop.body) - _assigned(loop.target)
    # The list of blocks may be gone through twice, so it has to be the module's own.
    callees = [part.func for part in ast.walk(loop.iter) if isinstance(part, ast.Call)]
    if (
        block not in _names_in(loop.target)
        or hidden in _names_in(*args, *named, *before, loop.target)
        or not _only_prepares(before, unset)
        or not (_only_looks_up(*args, *named) and unset.isdisjoint(_names_in(*args, *named)))
        or not {module, *_ITERATING}.issuperset(_names_in(loop.iter))
        or not all(isinstance(callee, ast.Name) for callee in callees)
        or not (_assigned(loop) - {hidden}).isdisjoint(_names_in(*later))
    ):
        return None
    call = ast.unparse(ast.Call(ast.Name("_torchlass_call"), [ast.Name(block), *args], named))
    (yielding,) = ast.parse(f"yield {call}").body
    detour: Any = ast.parse(_DETOUR.format(module=module, hidden=hidden))
    detour.body[0].body = [ast.For(loop.target, loop.iter, [*before, yielding], [])]
    detour = copy.deepcopy(detour)
    for node in ast.walk(detour):
        ast.copy_location(node, loop)
    detour.body[2].body = [loop]
    statements: list[ast.stmt] = detour.body
    return statements


def _drawing_once(run: Callable[..., Any], *arguments: Any) -> Any:
    """Restores the random state if `run` declines, so that the model's own loop draws the same."""
    state = torch.get_rng_state()
    if (hidden := run(*arguments)) is None:
        torch.set_rng_state(state)
    return hidden


def _sees_torch(function: FunctionType) -> bool:
    return "torch" in function.__code__.co_names and function.__globals__.get("torch") is torch


def _rewritten(function: FunctionType, run: Callable[..., Any]) -> FunctionType:
    source, code = definition_of(function), function.__code__
    body, module = copy.deepcopy(source.body), code.co_varnames[0]
    loops = [x for x in body if isinstance(x, ast.For)]
    found = [(x, _detour(x, body[body.index(x) + 1 :], module)) for x in loops]
    loop, detour = next(((x, made) for x, made in found if made), (None, None))
    draws = loop is not None and any(map(_draws, ast.walk(loop)))
    if loop is None or detour is None or (draws and not _sees_torch(function)):
        where = f": `{source.quote(loops[-1])}`" if loops else ""
        raise Obstacle(f"its forward has no loop that only calls the blocks in turn{where}")
    body[body.index(loop) : body.index(loop) + 1] = detour

    run = functools.partial(_drawing_once, run) if draws else run
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    cells |= {"_torchlass_run": CellType(run), "_torchlass_call": CellType(_call)}
    for library in LIBRARIES:
        cells |= {name: CellType(x) for name, x in library.mask_makers(function).items()}
    tree: Any = ast.parse(f"def _torchlass_outer({', '.join(cells)}):\n def {code.co_name}(): pass")
    definition = tree.body[0].body[0]
    definition.args, definition.body = source.parameters, body
    codes = codes_in(compile(tree, code.co_filename, "exec", dont_inherit=True))
    new = next(each for each in codes if each.co_name == code.co_name)
    closure = tuple(cells[name] for name in new.co_freevars)
    made = FunctionType(new, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__, made.__qualname__ = function.__kwdefaults__, function.__qualname__
    return made


def _around(wrapper: Any, inner: FunctionType) -> FunctionType:
    if not hasattr(wrapper, "__wrapped__"):
        return inner
    if not any(
        cell.cell_contents is wrapper.__wrapped__
        for cell in getattr(wrapper, "__closure__", None) or ()
    ):
        raise Obstacle("its forward has a decorator that cannot be copied")
    return rewrapped(wrapper, _around(wrapper.__wrapped__, inner))


@functools.cache
def _copy_or_reason(forward: Any, code: CodeType | None, run: Any) -> FunctionType | str:
    """The copy, or why there is none. `code` is only a cache key: a reload changes a function's."""
    try:
        return _around(forward, _rewritten(inspect.unwrap(forward), run))
    except Obstacle as obstacle:
        return str(obstacle)


def with_detour(forward: Any, run: Callable[..., Any]) -> FunctionType:
    """A copy of the forward, with its decorators, that first offers its loop to `run`.

    That takes the module, the hidden states, and a function that lists the calls. It returns the
    last block's result, or None.
    """
    found = _copy_or_reason(forward, getattr(inspect.unwrap(forward), "__code__", None), run)
    if isinstance(found, str):
        raise Obstacle(found)
    return found
