"""Tells a rotation by what it does to each pair of a head's columns, however that is written.

Slices, `chunk`, `split` and `unbind` all take a pair's two columns apart, and `cat` and `stack` put
them together. In between, each column is a polynomial, which is compared with the rotation's.
"""

import enum
import itertools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..algebra import Formula, variable
from ..assumptions import Assumptions, Obstacle
from ..graph import Value
from ..patterns import Found, is_same, item_of, maker, match, number
from .dtypes import without_cast


class Angles(enum.Enum):
    """What the model's cosines and sines are given for."""

    COLUMNS = enum.auto()
    PAIRS = enum.auto()
    # For the pairs, in the first half of a tensor that is as wide as the columns.
    FIRST_HALF = enum.auto()
    # For the pairs, as one complex tensor.
    COMPLEX = enum.auto()


@dataclass(frozen=True)
class RotationForm:
    # Whether a pair is two neighbouring columns, rather than one from each half: in the result, and
    # in the input.
    interleaved: bool
    reads_interleaved: bool
    angles: Angles
    is_clockwise: bool = False
    # Whether it may leave a head's last columns alone.
    is_partial: bool = False
    # Where the code gives the angles one more dimension, if it does.
    new_axis: int | None = None
    # The heads' number of dimensions, and of rotated columns, if the code counts on them.
    rank: int | None = None
    rotated: int | None = None
    # Whether torch would give the result the heads' order in memory. Otherwise it is contiguous.
    keeps_strides: bool = False

    @property
    def changes_angles(self) -> bool:
        """Whether the kernel needs others than the model's."""
        return self.angles is not Angles.COLUMNS or self.is_clockwise


class Rotated(NamedTuple):
    result: Value
    heads: Value
    cos: Value
    sin: Value
    form: RotationForm


class _Half(NamedTuple):
    """The first or the second column of each pair."""

    whole: Value
    column: int
    interleaved: bool
    # The code's `dim` and split size, which must be the last dimension and half of its size.
    dim: Value | None = None
    size: Value | None = None
    rank: int | None = None


# From a rotation's result to its heads, there are no more operations than this.
_MOST_DEPTH = 6
_ARITHMETIC: dict[tuple[str, int], Callable[..., Formula]] = {
    ("add", 2): operator.add,
    ("mul", 2): operator.mul,
    ("sub", 2): lambda x, y: x + y * -1,
    ("neg", 1): lambda x: x * -1,
}
_RESHAPES = "reshape", "view"
_HEADS = "heads"


def _with_last_as(sizes: str) -> list[str]:
    """X, with its last dimension as these two."""
    shapes = f"*X.shape[:-1], {sizes}", f"X.shape[:-1] + ({sizes})"
    return [f"unflatten(X, -1, ({sizes}))", *(f"{f}(X, {x})" for f in _RESHAPES for x in shapes)]


_IN_PAIRS = _with_last_as("-1, 2")
# Slices that take a column of each pair: which of the two, and whether they are neighbours.
_SLICES = {":N": (0, False), "0:N": (0, False), "N:": (1, False)}
_SLICES |= {"::2": (0, True), "0::2": (0, True), "1::2": (1, True)}
_SPLITS = {"chunk(X, 2, dim=D)": False, "split(X, N, dim=D)": False}
_SPLITS |= {f"unbind({x}, dim=-2)": False for x in _with_last_as("2, -1")}
_SPLITS |= {f"unbind({x}, dim=-1)": True for x in _IN_PAIRS}
_STACK = "stack((A, B), dim=-1)"
_JOINS = {"cat((A, B), dim=D)": False, f"flatten({_STACK}, start_dim=F)": True}
_JOINS |= {f"{f}({_STACK}, {x})": True for f in _RESHAPES for x in ("X.shape", "*X.shape")}
_EVEN, _ODD = [f"(..., slice({x}, None, 2)), A" for x in (0, None)], "(..., slice(1, None, 2)), B"
_JOINS |= {f"filled(filled(empty_like(X), {even}), {_ODD})": True for even in _EVEN}
_COMPLEX = [f"flatten(view_as_real(view_as_complex({x}) * C), start_dim=F)" for x in _IN_PAIRS]


def _match(patterns: Any, value: Value, seen: Assumptions, **bound: Value) -> Found | None:
    return match(patterns, value, seen, without_cast, **bound)


def _as_half(value: Value, seen: Assumptions) -> _Half | None:
    if item := item_of(value, 2):
        for pattern, interleaved in _SPLITS.items():
            if found := _match(pattern, item[0], seen):
                return _Half(found["X"], item[1], interleaved, found.get("D"), found.get("N"))
    if not maker(value, "getitem"):
        return None
    for index in (0, 1):
        if found := _match([f"{x}[..., {index}]" for x in _IN_PAIRS], value, seen):
            return _Half(found["X"], index, True)
    for last, (index, interleaved) in _SLICES.items():
        for others, rank in (("...", None), (":, :, :", 4)):
            if found := _match(f"X[{others}, {last}]", value, seen):
                return _Half(found["X"], index, interleaved, None, found.get("N"), rank)
    return None


def _as_join(value: Value, seen: Assumptions) -> tuple[Found, bool] | None:
    for pattern, interleaved in _JOINS.items():
        if found := _match(pattern, value, seen):
            return found, interleaved
    return None


def _operands(value: Value) -> list[Value]:
    """Those of a sum, a difference, a product or a negation."""
    node = value.node
    is_plain = node and (node.op, len(node.inputs)) in _ARITHMETIC and not any(node.keywords)
    return node.inputs if node and is_plain and not node.effect else []


def _leaves(value: Value, seen: Assumptions, depth: int = _MOST_DEPTH) -> Iterator[Value]:
    """The value, and all that arithmetic and joins have made it from."""
    yield (value := without_cast(value))
    join = _as_join(value, seen)
    for part in ((join[0]["A"], join[0]["B"]) if join else _operands(value)) if depth else ():
        yield from _leaves(part, seen, depth - 1)


@dataclass
class _Pairs:
    """Writes values as formulas of these heads' columns. Any other value counts as an angle."""

    heads: Value
    seen: Assumptions
    angles: list[Value] = field(default_factory=list)
    # What the code counts on, by the fields of `RotationForm`.
    facts: dict[str, Any] = field(default_factory=dict)
    uses_whole_heads: bool = False

    def note(self, name: str, value: object) -> None:
        if value is not None and self.facts.setdefault(name, value) != value:
            raise Obstacle

    def require_last(self, dim: Value | None, from_the_end: int = -1) -> None:
        if dim is not None and (index := number(dim, self.seen)) != from_the_end:
            if index is None or index < 0:
                raise Obstacle
            self.note("rank", index + 1)

    def require_half(self, size: Value) -> None:
        if (half := number(size, self.seen)) is not None:
            return self.note("rotated", 2 * half)
        found = _match("W // 2", size, self.seen)
        if found is None:
            raise Obstacle
        width, shapes = found["W"], ["X.shape", "size(X)"]
        if found := _match(["X.shape[D]", "size(X, dim=D)"], width, self.seen, X=self.heads):
            return self.require_last(found["D"])
        sizes = maker(width, "unpack")
        is_last = sizes and "*" not in sizes.code and sizes.outputs[-1] is width
        if not (sizes and is_last and _match(shapes, sizes.inputs[0], self.seen, X=self.heads)):
            raise Obstacle

    def is_of_heads(self, value: Value) -> bool:
        return any(
            is_same(half.whole if (half := _as_half(x, self.seen)) else x, self.heads)
            or is_same(x, self.heads)
            for x in _leaves(value, self.seen)
        )

    def angle(self, value: Value, index: int | None) -> Formula:
        if not any(is_same(value, known) for known in self.angles):
            self.angles.append(value)
        return variable((next(i for i, x in enumerate(self.angles) if is_same(value, x)), index))

    def column(self, value: Value, index: int | None) -> Formula:
        """The formula for column `index` of each pair, in a value that has both columns.

        If `index` is None, the value is half as wide, with one element for each pair.
        """
        value = without_cast(value)
        if not (self.is_of_heads(value) or maker(value, "neg")):
            return self.angle(value, index)
        if index is not None and is_same(value, self.heads):
            self.uses_whole_heads = True
            return variable((_HEADS, index))
        if index is None and (half := _as_half(value, self.seen)):
            if not is_same(half.whole, self.heads):
                raise Obstacle
            self.note("reads_interleaved", half.interleaved)
            self.note("rank", half.rank)
            self.require_last(half.dim)
            if half.size is not None:
                self.require_half(half.size)
            return variable((_HEADS, half.column))
        if index is not None and (join := _as_join(value, self.seen)):
            found, interleaved = join
            if "X" in found and not is_same(found["X"], self.heads):
                raise Obstacle
            self.note("interleaved", interleaved)
            self.require_last(found.get("D"))
            self.require_last(found.get("F"), -2)
            return self.column(found["AB"[index]], None)
        if not (value.node and (operands := _operands(value))):
            raise Obstacle
        return _ARITHMETIC[value.node.op, len(operands)](*(self.column(x, index) for x in operands))

    def keeps_strides(self, value: Value) -> bool:
        """Whether torch gives it the heads' strides. Arithmetic follows its first full operand."""
        value = without_cast(value)
        first = next(filter(self.is_of_heads, _operands(value)), None)
        is_like_them = is_same(value, self.heads) or maker(value, "filled") is not None
        return is_like_them or (first is not None and self.keeps_strides(first))

    def rotation(self, result: Value) -> Rotated:
        columns = [self.column(result, index) for index in (0, 1)]
        self.note("keeps_strides", self.keeps_strides(result))
        a, b = (variable((_HEADS, index)) for index in (0, 1))
        layout = self.facts.get("reads_interleaved"), self.facts.get("interleaved")
        # DeepSeek's takes neighbours and gives halves.
        is_usual = layout[0] == layout[1] or (layout == (True, False) and not self.uses_whole_heads)
        places = {Angles.COLUMNS: (0, 1), Angles.PAIRS: (None, None)}
        for (cos, sin), sign, angles in itertools.product([(0, 1), (1, 0)], (1, -1), places):
            (c, d), (s, t) = ([variable((x, i)) for i in places[angles]] for x in (cos, sin))
            if is_usual and columns == [a * c + b * s * -sign, b * d + a * t * sign]:
                form = RotationForm(angles=angles, is_clockwise=sign < 0, **self.facts)
                return Rotated(result, self.heads, self.angles[cos], self.angles[sin], form)
        raise Obstacle


def _whole_rotation(result: Value, seen: Assumptions) -> Rotated | None:
    try:
        if found := _match(_COMPLEX, result, seen):
            pairs = _Pairs(found["X"], seen)
            pairs.require_last(found["F"], -2)
            form = RotationForm(True, True, Angles.COMPLEX, keeps_strides=True, **pairs.facts)
            return Rotated(result, found["X"], found["C"], found["C"], form)
    except Obstacle:
        return None
    halves = (_as_half(value, seen) for value in _leaves(result, seen))
    for heads in dict.fromkeys(half.whole for half in halves if half):
        try:
            return _Pairs(heads, seen).rotation(result)
        except Obstacle:
            continue
    return None


def _partial_rotation(result: Value, seen: Assumptions) -> Rotated | None:
    found = _match("cat((R, X[..., N:]), dim=-1)", result, seen)
    if not (found and (part := _whole_rotation(found["R"], seen))):
        return None
    if not _match("X[..., :N]", part.heads, seen, X=found["X"], N=found["N"]):
        return None
    form, rotated = (
        replace(part.form, is_partial=True, keeps_strides=False),
        number(found["N"], seen),
    )
    width = "C.shape[-1]" if form.angles is Angles.COLUMNS else "2 * C.shape[-1]"
    if rotated is not None and form.rotated in (None, rotated):
        form = replace(form, rotated=rotated)
    elif not any(_match(width, found["N"], seen, C=x) for x in (part.cos, part.sin)):
        return None
    return Rotated(result, found["X"], part.cos, part.sin, form)


def _with_angles_as_given(rotated: Rotated, seen: Assumptions) -> Rotated:
    """Takes in what the code does to both angles first, so that the host need not run it."""

    def both(pattern: str) -> Found | None:
        cos = _match(pattern, rotated.cos, seen)
        bound = {"D": cos["D"]} if cos and "D" in cos else {}
        sin = cos and _match(pattern, rotated.sin, seen, **bound)
        return cos and sin and cos | {"S": sin["C"]}

    form = rotated.form
    found = both("repeat_interleave(C[..., :C.shape[-1] // 2], 2, dim=-1)")
    if found and form.interleaved and form.angles is Angles.COLUMNS:
        form = replace(form, angles=Angles.FIRST_HALF)
        rotated = rotated._replace(cos=found["C"], sin=found["S"], form=form)
    found = both("unsqueeze(C, dim=D)")
    if found and (axis := number(found["D"], seen)) not in (None, -1):
        form = replace(form, new_axis=axis)
        rotated = rotated._replace(cos=found["C"], sin=found["S"], form=form)
    return rotated


def views_in_pairs(heads: Value, seen: Assumptions) -> Iterator[tuple[Value, str]]:
    """The views of the heads as pairs, each with code that makes a view of the same shape."""
    for value in [user.output for user in heads.users if len(user.outputs) == 1]:
        if without_cast(value) is without_cast(heads):
            yield from views_in_pairs(value, seen)
        elif _match(_IN_PAIRS, value, seen, X=without_cast(heads)):
            yield value, (code := "{0}.unflatten(-1, (-1, 2))")
            for user in value.users:
                if user.op == "view_as_complex":
                    yield user.output, code + "[..., 0]"


def rotation_in(result: Value, seen: Assumptions) -> Rotated | None:
    if not maker(without_cast(result), "add", "sub", "cat", "flatten", "filled", *_RESHAPES):
        return None
    rotated = _partial_rotation(result, seen) or _whole_rotation(result, seen)
    return rotated and _with_angles_as_given(rotated, seen)
