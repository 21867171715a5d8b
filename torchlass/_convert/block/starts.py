"""Finds an attention that does nothing to its queries and keys but rotate them."""

import ast
from typing import Any, NamedTuple

from ..source.patterns import Found, match, name_of
from .editor import Editor

_SHAPES = "TOKENS = X.shape[:-1]", "SHAPE = (*TOKENS, -1, self.WIDTH)"
_AS_HEADS = ".view(SHAPE).transpose(1, 2)"
_LAYERS = "Q = self.FIRST(X)", "K = self.SECOND(X)", "V = self.THIRD(X)"
_HEADS_OF_LAYERS = tuple(layer + _AS_HEADS for layer in _LAYERS)
_HEADS = tuple(f"{name} = {name}{_AS_HEADS}" for name in "QKV")
_ROTATION = "COS, SIN = ANGLES", "Q, K = FUNCTION(Q, K, COS, SIN)"
_PACKED = (
    "WHOLE = self.FIRST(X)",
    "CUT = self.config.HEADS * self.WIDTH",
    "Q = WHOLE[..., :CUT]",
    "K = WHOLE[..., CUT:CUT + self.KEYS * self.WIDTH]",
    "V = WHOLE[..., CUT + self.KEYS * self.WIDTH:]",
)
# Llama's and Phi-3's.
_FORMS = _HEADS_OF_LAYERS, (*_PACKED, *_HEADS)


class Start(NamedTuple):
    # The parameter that holds the angles, and the attribute that is a head's width.
    angles: str
    width: str
    # For a packed layer: the config's attribute that counts heads, and the module's for the keys'.
    counts: tuple[str, ...]

    def packed_widths(self, module: Any) -> list[Any]:
        """Of the queries and the keys."""
        counts = getattr(module.config, self.counts[0]), getattr(module, self.counts[1])
        return [count * getattr(module, self.width) for count in counts]


def _match_all(patterns: tuple[str, ...], body: list[ast.stmt]) -> Found | None:
    found: Found | None = {"": None}
    for pattern, statement in zip(patterns, [*body, None], strict=False):
        found = found and match(pattern, statement, **found)
    return found


def start_of(editor: Editor) -> Start | None:
    """For a forward that has not been rewritten yet."""
    matches = (_match_all((*_SHAPES, *form, *_ROTATION), editor.body) for form in _FORMS)
    if (found := next(filter(None, matches), None)) is None:
        return None
    names = [name_of(part) for part in found.values() if isinstance(part, ast.AST)]
    if None in names or len(set(names)) < len(names):
        return None
    if [found["X"].id] != editor.parameters[1:2] or found["ANGLES"].id not in editor.parameters:
        return None
    counts = tuple(found[key] for key in ("HEADS", "KEYS") if key in found)
    return Start(found["ANGLES"].id, found["WIDTH"], counts)
