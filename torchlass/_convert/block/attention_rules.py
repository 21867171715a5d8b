"""Finds the steps of attention.py among a method's statements, and calls them instead."""

import ast
from typing import Any

from ..purity import Unprovable, binding_of
from ..source.patterns import Found, fill, match, name_of
from .attention import HeadNorm, LastLayer, Packed, Rotate, SharedInput
from .editor import Body, Editor, child_called, is_dead, names_in
from .rotations import recognise_rotation

_RESHAPING = {
    "view",
    "reshape",
    "transpose",
    "permute",
    "contiguous",
    "unflatten",
    "unsqueeze",
    "chunk",
    "split",
    "size",
}
_CONDITIONAL = (ast.IfExp, ast.BoolOp, ast.NamedExpr, ast.comprehension)


def _is_harmless(editor: Editor, statement: ast.stmt) -> bool:
    """Whether a layer's call may move across it: it runs all its parts, and changes no tensor."""
    if not isinstance(statement, ast.Assign):
        return False
    for node in ast.walk(statement):
        is_reshaping = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _RESHAPING
        if name := child_called(node):
            if not (editor.is_layer(name) or editor.is_norm(name)):
                return False
        elif isinstance(node, _CONDITIONAL) or (isinstance(node, ast.Call) and not is_reshaping):
            return False
        if isinstance(node, (ast.Attribute, ast.Subscript)) and isinstance(node.ctx, ast.Store):
            return False
    return True


def _layer_calls(editor: Editor, statement: ast.stmt) -> list[tuple[ast.AST, str, str]]:
    """Each `self.layer(variable)`, with both names."""
    found = [(node, match("self.LAYER(X)", node)) for node in ast.walk(statement)]
    return [
        (node, call["LAYER"], call["X"].id)
        for node, call in found
        if call and editor.is_layer(call["LAYER"]) and name_of(call["X"])
    ]


def share_inputs(editor: Editor, body: Body) -> None:
    start = 0
    while start < len(body):
        calls: list[tuple[ast.AST, str, str]] = []
        for end, statement in enumerate(body[start:], start):
            if not _is_harmless(editor, statement):
                break
            own = _layer_calls(editor, statement)
            if end == start and not own:
                break
            input = (calls or own)[0][2]
            calls += [call for call in own if call[2] == input]
            if input in names_in([statement], ast.Store):
                break
        if len(calls := calls[:3]) > 1:
            _hoist(editor, body, start, calls)
        start += 1


def _hoist(editor: Editor, body: Body, start: int, calls: list[tuple[ast.AST, str, str]]) -> None:
    results = {node: editor.temporary() for node, _, _ in calls}

    class Replace(ast.NodeTransformer):
        def visit_Call(self, node: ast.Call) -> Any:
            return fill(results[node]) if node in results else self.generic_visit(node)

    step = editor.add(SharedInput(tuple(name for _, name, _ in calls)))
    call = fill(
        f"{', '.join(results.values())} = {step}.run(self, X, S)", X=calls[0][2], S=editor.stream
    )
    rest: Body = []
    for statement in body[start:]:
        rest.append(Replace().visit(statement))
        # As in the original, an output is freed once nothing is made of it.
        rest += [fill(f"del {name}") for name in results.values() if name in names_in([statement])]
    editor.replace(body, start, len(body), [call, *rest])


def unpack_layers(editor: Editor, body: Body) -> None:
    for index in reversed(range(len(body))):
        for find in (_as_split, _as_heads, _as_slices):
            if result := find(editor, body, index):
                found, end, method, kept = result
                step = editor.add(Packed(found.pop("LAYER")))
                parts = {name: part for name, part in found.items() if name}
                call = fill(f"Q, K, V = {step}.{method}", S=editor.stream, **parts)
                editor.replace(body, index, end, [*kept, call])
                break


# What matched, where that ends, the step's method with its arguments, and the statements that stay.
_Packing = tuple[Found, int, str, Body] | None


def _as_split(editor: Editor, body: Body, index: int) -> _Packing:
    found = match("Q, K, V = self.LAYER(X).split(SIZE, dim=DIM)", body[index])
    if found and editor.is_layer(found["LAYER"]):
        return found, index + 1, "split(self, X, S, SIZE, DIM)", []
    return None


def _whole_is_unused(editor: Editor, body: Body, found: Found | None, end: int) -> bool:
    if not found or body is not editor.body or not editor.is_layer(found["LAYER"]):
        return False
    whole = name_of(found["WHOLE"])
    return whole is not None and is_dead(whole, body[end:])


def _as_heads(editor: Editor, body: Body, index: int) -> _Packing:
    found = match(
        "WHOLE = self.LAYER(X).reshape(B, N, 3, H, D).permute(2, 0, 3, 1, 4)", body[index]
    )
    found = found and match("Q, K, V = WHOLE.unbind(0)", [*body, None][index + 1], **found)
    if found and _whole_is_unused(editor, body, found, index + 2):
        return found, index + 2, "heads(self, X, S, B, N, H, D)", []
    return None


def _as_slices(editor: Editor, body: Body, index: int) -> _Packing:
    found = match("WHOLE = self.LAYER(X)", body[index])
    if not found or not name_of(found["X"]):
        return None
    # Statements in between work out where to cut.
    start = index + 1
    while (
        start < len(body)
        and match("NAME = VALUE", body[start])
        and _is_harmless(editor, body[start])
    ):
        if {name_of(found["WHOLE"]), found["X"].id} & set(names_in([body[start]])):
            break
        start += 1
    cuts = "Q = WHOLE[..., :A]", "K = WHOLE[..., A:B]", "V = WHOLE[..., B:]"
    for cut, statement in zip(cuts, [*body[start:], None, None, None], strict=False):
        found = found and match(cut, statement, **found)
    if not found or not _whole_is_unused(editor, body, found, start + 3):
        return None
    if set(names_in([found["A"], found["B"]])) & set(
        names_in(found[name] for name in ("WHOLE", "Q", "K"))
    ):
        return None
    return found, start + 3, "slices(self, X, S, A, B)", body[index + 1 : start]


def rotate(editor: Editor, body: Body) -> None:
    for index, statement in enumerate(body):
        found = match("Q, K = FUNCTION(Q, K, COS, SIN)", statement)
        names = (
            [name_of(found[name]) for name in ("FUNCTION", "Q", "K", "COS", "SIN")]
            if found
            else [None]
        )
        function = editor.function
        if None in names or len(set(names)) < 5 or names[0] in function.__code__.co_varnames:
            continue
        if names[0] not in function.__globals__:
            continue
        binding = binding_of(function, str(names[0]), ())
        try:
            rotary = recognise_rotation(binding.value)
        except Unprovable as reason:
            editor.leftovers.append((str(binding), str(reason)))
            continue
        norms = [_norm_before(editor, body[:index], str(name)) for name in names[1:3]]
        deferred = [norm for norm in norms if norm] if all(norms) else []
        for _, assignment, value in deferred:
            assignment.value = value
        step = editor.add(Rotate(rotary, binding, tuple(norm for norm, _, _ in deferred)))
        call = f"{names[1]}, {names[2]} = {step}.run(self, S, {', '.join(map(str, names))})"
        editor.replace(body, index, index + 1, [fill(call, S=editor.stream)])


def _norm_before(editor: Editor, earlier: Body, name: str) -> tuple[HeadNorm, Any, ast.expr] | None:
    """The norm that last gave `name` its value, that assignment, and its value without the norm."""
    for statement in reversed(earlier):
        if not _is_harmless(editor, statement):
            return None
        if name not in names_in([statement]):
            continue
        by_token = match(f"{name} = self.NORM(X).transpose(1, 2)", statement)
        found = by_token or match(f"{name} = self.NORM(X)", statement)
        if not found or not editor.is_norm(found["NORM"]):
            return None
        value = fill("X.transpose(1, 2)" if by_token else "X", X=found["X"])
        return HeadNorm(found["NORM"], bool(by_token)), statement, value
    return None


def end_in_layer(editor: Editor) -> tuple[LastLayer | None, bool]:
    """The step, if what is returned comes from a layer, and whether that is in a tuple."""
    body = editor.body
    returned = body[-1].value if isinstance(body[-1], ast.Return) else None
    value, *others = (
        returned.elts if isinstance(returned, ast.Tuple) and returned.elts else [returned]
    )
    start = len(body) - 1
    later: list[str] = []
    while True:
        if name_of(value) and start > 0 and (found := match("X = VALUE", body[start - 1], X=value)):
            start, value = start - 1, found["VALUE"]
        if not (call := match("self.CHILD(X)", value)) or editor.child(call["CHILD"]) is None:
            return None, False
        value = call["X"]
        if editor.is_layer(call["CHILD"]):
            break
        later.insert(0, call["CHILD"])
    if set(names_in(body[start:-1], ast.Store)) & set(names_in(o for o in others if o)):
        return None, False
    step = LastLayer(call["CHILD"], tuple(later))
    result = fill(f"{editor.add(step)}.run(self, X, S)", X=value, S=editor.stream)
    is_tuple = isinstance(returned, ast.Tuple)
    result = ast.Tuple([result, *(o for o in others if o)], ast.Load()) if is_tuple else result
    editor.replace(body, start, len(body), [ast.Return(result)])
    return step, is_tuple
