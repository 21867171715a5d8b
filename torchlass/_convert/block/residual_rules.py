"""Finds the steps of residual.py among a method's statements, and calls them instead."""

import ast
import copy
from dataclasses import dataclass, field
from typing import Any

from ..fusion import Mlp
from ..guards import fusion_of
from ..source.patterns import fill, match, name_of
from .editor import STREAM_CLASS, Editor, child_called, is_dead, names_in
from .residual import Branch, Handover
from .summary import Block


@dataclass
class _Link:
    """One call in a chain of children, each of which gets the last one's result first."""

    child: str
    call: ast.Call
    # The earliest statement that the chain needs, if it starts with this call.
    start: int
    # What the rest of a returned tuple is assigned to, or whether `[0]` drops it.
    extras: list[ast.expr] | None = None
    is_indexed: bool = False
    input: Any = field(init=False)
    keyword: str | None = None

    def __post_init__(self) -> None:
        first = self.call.keywords[0] if not self.call.args and self.call.keywords else None
        self.keyword = first.arg if first else None
        self.input = first.value if first and first.arg else next(iter(self.call.args), None)

    @property
    def is_plain(self) -> bool:
        has_one = len(self.call.args) == 1 and not self.call.keywords
        return has_one and self.extras is None and not self.is_indexed

    def others(self) -> list[ast.AST]:
        given = (*self.call.args, *(keyword.value for keyword in self.call.keywords))
        return [argument for argument in given if argument is not self.input]


def _chain(editor: Editor, value: Any, index: int) -> list[_Link]:
    """From the last call back to the first, through the statements just before `index`."""
    links: list[_Link] = []
    while True:
        extras = None
        if (
            name_of(value)
            and index > 0
            and (found := match("TARGET = VALUE", editor.body[index - 1]))
        ):
            target = found["TARGET"]
            if isinstance(target, ast.Tuple) and target.elts:
                target, *extras = target.elts
            if name_of(target) != value.id:
                return links
            index, value = index - 1, found["VALUE"]
        indexed = match("CALL[0]", value) if extras is None else None
        value = indexed["CALL"] if indexed else value
        name = child_called(value)
        if name is None or editor.child(name) is None:
            return links
        link = _Link(name, value, index, extras, bool(indexed))
        if link.input is None or isinstance(link.input, ast.Starred):
            return links
        links.append(link)
        value = link.input


def _roles(
    editor: Editor, chain: list[_Link], residual: str
) -> tuple[_Link | None, _Link, list[str]] | None:
    """The norm of the residual, the main child, and the names of those that follow it."""

    def does_the_work(link: _Link) -> bool:
        child: Any = editor.child(link.child)
        return not link.is_plain or editor.is_layer(link.child) or bool(child._modules)

    place = next((place for place, link in enumerate(chain) if does_the_work(link)), None)
    if place is None:
        return None
    main, later = chain[place], [link.child for link in reversed(chain[:place])]
    norm = chain[place + 1] if place + 1 < len(chain) else None
    if norm and norm.is_plain and editor.is_norm(norm.child) and name_of(norm.input):
        before = editor.body[norm.start - 1] if norm.start else None
        is_residual = norm.input.id == residual or match(f"{residual} = X", before, X=norm.input)
        if is_residual and not set(names_in(main.others())) & set(
            names_in(editor.body[norm.start : main.start], ast.Store)
        ):
            return norm, main, later
    gains = editor.is_layer(main.child) or isinstance(
        fusion_of(editor.child(main.child)), (Mlp, Block)
    )
    return (None, main, later) if gains or (later and editor.is_norm(later[-1])) else None


def add_branches(editor: Editor) -> None:
    # From the end, so that a change leaves the places of the earlier statements as they are.
    index = len(editor.body) - 1
    while index >= 0:
        index = _add_branch(editor, index) - 1


def _add_branch(editor: Editor, index: int) -> int:
    """Returns the first statement that has been dealt with."""
    body, holder = editor.body, editor.body[index]
    if not isinstance(holder, (ast.Assign, ast.Return)):
        return index
    total: Any = holder.value
    normed = match("self.NORM(X)", total)
    total = normed["X"] if normed else total
    if not (isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add)):
        return index
    residual: Any
    for residual, branch in ((total.left, total.right), (total.right, total.left)):
        roles = (
            _roles(editor, _chain(editor, branch, index), residual.id)
            if name_of(residual)
            else None
        )
        if roles is None:
            continue
        norm, main, later = roles
        start = (norm or main).start
        extras = names_in(main.extras or [])
        lost = set(names_in(body[start:index], ast.Store)) - set(extras)
        rebound = names_in(holder.targets, ast.Store) if isinstance(holder, ast.Assign) else []
        is_unseen = all(name in rebound or is_dead(name, body[index + 1 :]) for name in lost)
        if residual.id in {*lost, *extras} or not is_unseen:
            continue
        step = Branch(
            norm.child if norm else None,
            main.child,
            tuple(later),
            main.keyword,
            main.extras is not None or main.is_indexed,
            main.is_plain and editor.is_layer(main.child),
        )
        name, stream, output = editor.add(step), editor.temporary(), editor.temporary()
        input = fill(f"{name}.enter(self, {stream})") if norm else main.input
        leave = fill(f"{name}.leave(self, {stream}, {output})")
        holder.value = fill(f"self.{normed['NORM']}(X)", X=leave) if normed else leave
        statements = [
            fill(f"{stream} = {STREAM_CLASS}({residual.id})"),
            _call(main, f"{name}.callee(self, {stream})", input, output),
            holder,
        ]
        if isinstance(holder, ast.Assign):
            statements.append(fill(f"del {stream}, {output}"))
        editor.replace(body, start, index + 1, statements)
        editor.first_branch = step, name_of(main.input), residual.id, start
        return start
    return index


def _call(link: _Link, callee: str, input: ast.expr, output: str) -> ast.stmt:
    call = copy.copy(link.call)
    call.func = fill(callee)
    call.args = [input if argument is link.input else argument for argument in call.args]
    call.keywords = [
        ast.keyword(k.arg, input) if k.value is link.input else k for k in call.keywords
    ]
    target: ast.expr = ast.Name(output, ast.Store())
    if link.extras is not None:
        target = ast.Tuple([target, *link.extras], ast.Store())
    return ast.Assign([target], fill("X[0]" if link.is_indexed else "X", X=call))


def hand_over(editor: Editor) -> None:
    body = editor.body
    for index in reversed(range(1, len(body))):
        holder = body[index]
        second = (
            match("self.SECOND(A, X)", holder.value)
            if isinstance(holder, (ast.Assign, ast.Return))
            else None
        )
        closing = fusion_of(editor.child(second["SECOND"])) if second else None
        if not (
            second and isinstance(closing, Block) and closing.is_closing and name_of(second["X"])
        ):
            continue
        chain, stream_name = _chain(editor, second["A"], index), second["X"].id
        if not chain or chain[0].start != index - 1 or name_of(chain[0].input) != stream_name:
            continue
        first, result = chain[0], name_of(second["A"])
        if result is None or stream_name in names_in([body[index - 1]], ast.Store):
            continue
        if result not in names_in([holder], ast.Store) and not is_dead(result, body[index + 1 :]):
            continue
        name, stream = (
            editor.add(Handover(first.child, second["SECOND"], first.is_plain)),
            editor.temporary(),
        )
        holder.value = fill(f"self.{second['SECOND']}({result}, {stream}.value)")  # type: ignore[attr-defined]
        statements = [
            fill(f"{stream} = {STREAM_CLASS}({stream_name})"),
            _call(first, f"{name}.callee(self, {stream})", first.input, result),
        ]
        editor.replace(body, index - 1, index, statements)
