"""The names and effects of the operations that a graph knows."""

import ast
import inspect
import math
from types import BuiltinFunctionType
from typing import Any

import torch

OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "+"),
    ast.Sub: ("sub", "-"),
    ast.Mult: ("mul", "*"),
    ast.Div: ("div", "/"),
    ast.FloorDiv: ("floor_divide", "//"),
    ast.Mod: ("remainder", "%"),
    ast.Pow: ("pow", "**"),
    ast.MatMult: ("matmul", "@"),
    ast.BitAnd: ("and", "&"),
    ast.BitOr: ("or", "|"),
    ast.BitXor: ("xor", "^"),
    ast.LShift: ("lshift", "<<"),
    ast.RShift: ("rshift", ">>"),
    ast.USub: ("neg", "-"),
    ast.UAdd: ("positive", "+"),
    ast.Invert: ("invert", "~"),
    ast.Not: ("not", "not "),
    ast.Eq: ("eq", "=="),
    ast.NotEq: ("ne", "!="),
    ast.Lt: ("lt", "<"),
    ast.LtE: ("le", "<="),
    ast.Gt: ("gt", ">"),
    ast.GtE: ("ge", ">="),
    ast.Is: ("is", "is"),
    ast.IsNot: ("is not", "is not"),
    ast.In: ("in", "in"),
    ast.NotIn: ("not in", "not in"),
}

# Operations whose results may share memory with their first input.
VIEWS = frozenset(
    {"bfloat16", "float", "half", "to", "type", "type_as", "contiguous"}
    | {"chunk", "getitem", "narrow", "split", "unbind", "expand", "expand_as"}
    | {"flatten", "reshape", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
    | {"movedim", "permute", "t", "transpose", "view_as_complex", "view_as_real"}
)
# Each is a pass over a tensor, which `explain` lists if it is left to torch.
ARITHMETIC = frozenset(
    {"abs", "add", "clamp", "clip", "div", "mul", "neg", "sub"}
    | {"cos", "erf", "exp", "pow", "rsqrt", "sin", "sqrt", "square"}
    | {"gelu", "leaky_relu", "mish", "relu", "sigmoid", "silu", "softplus", "tanh"}
    | {"group_norm", "layer_norm", "mean", "norm", "normalize", "rms_norm", "std", "sum", "var"}
    | {"cat", "dropout", "repeat_interleave", "stack"}
)
SIZE_QUERIES = frozenset({"shape", "size", "dim", "ndim", "numel", "device"})
# torch's functions and a tensor's methods that change nothing, and draw no random number.
PURE = VIEWS | (ARITHMETIC - {"dropout"}) | SIZE_QUERIES
PURE |= {"empty_like", "linear", "is_tensor", "promote_types"}

# Python functions whose results follow from their arguments alone, so the reader may call them.
FOLDABLE = (
    *(abs, bool, float, hasattr, int, isinstance, len, max, min, range, slice, tuple),
    inspect.signature,
    *(value for value in vars(math).values() if callable(value) and not isinstance(value, type)),
)


def torch_op(function: Any) -> str | None:
    """Its name, if this is one of torch's own functions and no patch of one."""
    if isinstance(function, BuiltinFunctionType):
        is_torchs = (function.__module__ or "").partition(".")[0] == "torch"
    else:
        home = getattr(function, "__globals__", None)
        is_torchs = any(home is vars(m) for m in (torch, torch.functional, torch.nn.functional))
    return function.__name__ if is_torchs else None
