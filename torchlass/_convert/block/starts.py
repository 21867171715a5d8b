"""Finds an attention that does nothing to its queries and keys but norm and rotate them."""

import ast
from typing import Any, NamedTuple

from ..source.patterns import Found, fill, match, name_of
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
# Llama's, Qwen3's, Gemma 3's, OLMo 2's and Phi-3's.
_FORMS = (
    _HEADS_OF_LAYERS,
    (
        "Q = self.QUERY_NORM(self.FIRST(X).view(SHAPE)).transpose(1, 2)",
        "K = self.KEY_NORM(self.SECOND(X).view(SHAPE)).transpose(1, 2)",
        _HEADS_OF_LAYERS[2],
    ),
    (*_HEADS_OF_LAYERS, "Q = self.QUERY_NORM(Q)", "K = self.KEY_NORM(K)"),
    (
        "Q = self.OF_QUERIES(self.FIRST(X))",
        "K = self.OF_KEYS(self.SECOND(X))",
        _LAYERS[2],
        *_HEADS,
    ),
    (*_PACKED, *_HEADS),
)


class Start(NamedTuple):
    # The parameter that holds the angles, and the attribute that is a head's width.
    angles: str
    width: str
    # The variables that hold the queries and the keys.
    variables: tuple[str, str]
    # The norms of the queries and the keys: of each head, or of all of a token's heads.
    head_norms: tuple[str, ...]
    token_norms: tuple[str, ...]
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
    pairs = ("QUERY_NORM", "KEY_NORM"), ("OF_QUERIES", "OF_KEYS"), ("HEADS", "KEYS")
    attributes = [tuple(found[key] for key in pair if key in found) for pair in pairs]
    return Start(found["ANGLES"].id, found["WIDTH"], (found["Q"].id, found["K"].id), *attributes)


def skip_token_norms(editor: Editor, start: Start) -> None:
    """Makes their calls depend on the rotation's still being to come."""
    statements = iter(editor.body)
    for name in start.token_norms:
        statement: Any = next(s for s in statements if match(f"Q = self.{name}(X)", s))
        statement.value = fill(
            "X if S is not None and S.is_rotated else CALL",
            X=statement.value.args[0],
            S=editor.stream,
            CALL=statement.value,
        )


def skip_views(editor: Editor, start: Start) -> None:
    """Nothing is made of the queries and the keys while the stream holds their finished heads."""
    query, key = map(ast.Name, start.variables)
    statement: Any
    for statement in editor.body:
        if match("Q, K = ROTATED", statement, Q=query, K=key):
            return
        if any(match("X = VIEW", statement, X=variable) for variable in (query, key)):
            statement.value = fill(
                "None if S is not None and S.heads is not None else VIEW",
                S=editor.stream,
                VIEW=statement.value,
            )
