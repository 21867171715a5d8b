"""Whether a model's own eager attention is the plain formula. Each model has a function for it."""

import ast
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._convert.assumptions import Assumptions, Obstacle, is_literal
from ..._convert.graph import Value
from ..._convert.patterns import assume
from ..._convert.read.source import source_of

# Keywords that make attention more than the formula. A block that is given one keeps its padding.
CHANGING_ATTENTION = {"position_bias", "softcap", "s_aux", "output_attentions"}
_KEYS = 7
# The keywords that the formula has.
_FOLLOWED = frozenset({"scaling", "dropout"})


def computes_attention(
    function: Callable[..., Any],
    module: Any,
    shape: tuple[int, int, int],
    scale: float,
    cap: float,
    keywords: dict[str, Any],
    queries: int = 1,
    mask: Tensor | None = None,
) -> bool:
    """Tries it on the host, with small scores that show a sink, and large ones that show a cap."""
    # A function from elsewhere may have a window or a bound that so few keys would not reveal.
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
        raise Obstacle("its eager attention is not transformers' own")
    (heads, key_heads, width), generator = shape, torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(2, count, length, width, dtype=torch.float64, device="cpu", generator=generator)
        for count, length in [(heads, queries), (key_heads, _KEYS), (key_heads, _KEYS)]
    )
    query /= scale * width**0.5
    query[1, ..., 0], key[1, ..., 0] = 40 / scale, 1
    keys, values = (x.repeat_interleave(heads // key_heads, 1) for x in (key, value))
    scores = query @ keys.mT * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + (0 if mask is None else mask)
    dropout = keywords.get("dropout") or 0.0
    # Both draw the same numbers, and leave the generator as it was.
    with torch.random.fork_rng([], enabled=dropout > 0):
        weights = F.dropout(scores.softmax(-1), dropout, module.training)
    with torch.random.fork_rng([], enabled=dropout > 0):
        found = function(module, query, key, value, mask, **keywords)[0]
    return torch.allclose(found, (weights @ values).transpose(1, 2), atol=1e-4)


class _ModuleStandIn:
    """Stands in for the attention module in a trial. Each attribute read becomes an assumption."""

    def __init__(self, code: str, seen: Assumptions) -> None:
        self._code, self._seen = code, seen

    def __getattr__(self, name: str) -> Any:
        code, seen = f"{self._code}.{name}", self._seen
        if not seen.decide(f"hasattr({self._code}, {name!r})"):
            raise AttributeError(name)
        if not is_literal(seen.peek(code)):
            seen.fix(f"type({code})")
            raise Obstacle(f"its eager attention uses {name}")
        return seen.fix(code)


def _keywords_read(function: Any) -> dict[str, Any]:
    """The defaults of its parameters after the mask, less those that it ignores."""
    parts = (part for statement in source_of(function).body for part in ast.walk(statement))
    names = {part.id for part in parts if isinstance(part, ast.Name)}
    parameters = [*inspect.signature(function).parameters.values()][5:]
    return {x.name: x.default for x in parameters if x.name in names}


def require_plain_attention(
    function: Any, module: str, given: dict[str | None, Value], seen: Assumptions
) -> None:
    """Raises unless it is a softmax of scaled scores plus the mask, with dropout in training."""
    read, keywords = _keywords_read(function), dict[str, Any]()
    seen.fix(f"{seen.scope.name_of(function)}.__code__")
    for name, value in given.items():
        if name in read or name in _FOLLOWED:
            if not (value.known and is_literal(value.known.value)):
                raise Obstacle(f"its eager attention's {name} is no setting")
            keywords[str(name)] = assume(value.known, seen)
        elif name and name != "**":
            keywords[name] = None
    # A trial is too short to show what another keyword does, such as a window.
    for name in sorted(read.keys() - _FOLLOWED):
        if keywords.get(name, read[name] if name in CHANGING_ATTENTION else ...) is not None:
            raise Obstacle(f"its eager attention uses {name}")

    settings = _ModuleStandIn(module, seen)
    groups, width = getattr(settings, "num_key_value_groups", 1), getattr(settings, "head_dim", 16)
    shape, scale = (2 * groups, 2, width), keywords.get("scaling") or width**-0.5
    # The mask is not triangular, so that a function which is causal by itself fails.
    hides = torch.arange(2 * _KEYS**2, device="cpu").view(2, 1, _KEYS, _KEYS) % 3 == 0
    for mask in (None, hides.double() * torch.finfo(torch.float32).min):
        try:
            agrees = computes_attention(function, settings, shape, scale, 0, keywords, _KEYS, mask)
        except (AttributeError, RuntimeError, TypeError):
            # One that needs a mask is never called without.
            agrees = mask is None
        if not agrees:
            raise Obstacle("its eager attention is more than a softmax of scaled scores")
