"""Elementwise formulas in a normal form, so that two spellings of one function compare equal."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

from .assumptions import Obstacle

# Each factor with its power.
Monomial = frozenset[tuple[Hashable, int]]

# Models spell out constants such as sqrt(2 / pi). This many digits is all that float32 holds.
SIGNIFICANT_DIGITS = 7
# An MLP's formula has a few terms. Products of sums multiply their number, so it needs a limit.
MAX_TERMS = 32


@dataclass(frozen=True)
class Formula:
    """A polynomial in opaque factors. A term that cancels stays, since it can still be NaN."""

    terms: frozenset[tuple[Monomial, float]]

    def __add__(self, other: "Formula | float") -> "Formula":
        return _collect([*self.terms, *_lift(other).terms])

    def __mul__(self, other: "Formula | float") -> "Formula":
        return _collect(
            (frozenset((Counter(dict(left)) + Counter(dict(right))).items()), a * b)
            for left, a in self.terms
            for right, b in _lift(other).terms
        )

    def rounded(self) -> "Formula":
        return _collect(
            (monomial, float(f"{scale:.{SIGNIFICANT_DIGITS}g}")) for monomial, scale in self.terms
        )

    def through(self, function: str) -> "Formula":
        """`function(self)`, as a new opaque factor."""
        return variable((function, self.rounded()))


# Equal variables are then one object, so comparing nested formulas does not walk every path.
@functools.lru_cache(maxsize=4096)
def variable(name: Hashable) -> Formula:
    return _collect([(frozenset({(name, 1)}), 1.0)])


def _lift(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else _collect([(frozenset(), value)])


def _collect(terms: Iterable[tuple[Monomial, float]]) -> Formula:
    sums: defaultdict[Monomial, float] = defaultdict(float)
    for monomial, scale in terms:
        sums[monomial] += scale
    if len(sums) > MAX_TERMS:
        raise Obstacle("its arithmetic is far longer than an MLP's")
    return Formula(frozenset(sums.items()))


def _gelu_tanh(x: Formula) -> Formula:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * 0.5 * (inner.through("tanh") + 1)


ACTIVATION_FORMULAS: dict[str, Callable[[Formula], Formula]] = {
    "relu": lambda x: x.through("relu"),
    "relu2": lambda x: x.through("relu") * x.through("relu"),
    "gelu": lambda x: x * 0.5 * ((x * math.sqrt(0.5)).through("erf") + 1),
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: x * (x * 1.702).through("sigmoid"),
    "silu": lambda x: x * x.through("sigmoid"),
}


@functools.lru_cache(maxsize=256)
def activation_in(result: Formula, argument: Formula, factor: Formula | float) -> str | None:
    """The activation for which `result` is `activation(argument) * factor`, if there is one."""
    for name, activation in ACTIVATION_FORMULAS.items():
        if (activation(argument) * factor).rounded() == result.rounded():
            return name
    return None
