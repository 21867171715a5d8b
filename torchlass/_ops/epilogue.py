"""Output functors that users write."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._build import custom
from .._build.custom import Definition
from .._runtime.native import define_families

# What the kernels' arguments have room for, beside the bias and the residual.
LIMITS = {"scalars": 8, "row_vectors": 2, "column_vectors": 2, "tensors": 2}


class Epilogue:
    """An elementwise function in CUDA C++, for `linear`'s `activation`.

    The code is the body of a function that returns a float. It sees `x`, one element of
    `input @ weight.T + bias`, and each named input as a float. Call the Epilogue with those inputs:

        softcap = Epilogue("return cap * tanhf(x / cap);", scalars=["cap"])
        logits = linear(hidden, weight, activation=softcap(cap=30.0))

    Args:
        code: Returns the output element.
        derivative: Returns its derivative with respect to `x`. Training needs it. To train named
            tensors too, give a dict from "x" and their names to such code.
        scalars: Names of Python numbers. Their values can change without a new build.
        row_vectors: Names of tensors with one value per output feature, like a bias.
        column_vectors: Names of tensors with one value per token.
        tensors: Names of tensors that broadcast to the output.
    """

    def __init__(
        self,
        code: str,
        *,
        derivative: str | Mapping[str, str] | None = None,
        scalars: Sequence[str] = (),
        row_vectors: Sequence[str] = (),
        column_vectors: Sequence[str] = (),
        tensors: Sequence[str] = (),
    ) -> None:
        derivatives: dict[str, str] = {}
        if derivative is not None:
            derivatives |= derivative if isinstance(derivative, Mapping) else {"x": derivative}
        for part, text in [("code", code), *(("derivative", d) for d in derivatives.values())]:
            if not isinstance(text, str):
                raise TypeError(
                    f"torchlass: an Epilogue's {part} is a string of CUDA C++, such as "
                    f"'return x * x;', got {type(text).__name__}"
                )
        kinds = dict(zip(LIMITS, (scalars, row_vectors, column_vectors, tensors), strict=True))
        taken = {"x"}
        for kind, names in kinds.items():
            if isinstance(names, str) or len(names) > LIMITS[kind]:
                raise ValueError(
                    f"torchlass: {kind} must be a list of at most {LIMITS[kind]} names, got "
                    f"{names!r}"
                )
            for name in names:
                is_valid = isinstance(name, str) and name.isascii() and name.isidentifier()
                if not is_valid or name in taken:
                    raise ValueError(
                        f"torchlass: {name!r} cannot name an input; names are distinct C++ "
                        "identifiers, and x is taken"
                    )
                taken.add(name)
        if unknown := derivatives.keys() - (taken - set(scalars)):
            raise ValueError(
                f"torchlass: derivative has {sorted(map(str, unknown))}, but only x and the named "
                "tensors can have one"
            )
        stored = (
            tuple(sorted(derivatives.items()))
            if derivatives.keys() - {"x"}
            else derivatives.get("x")
        )
        self._definition = Definition(code, stored, *map(tuple, kinds.values()))
        families = custom.register(self._definition)
        define_families(families)
        self._family = families[0]
        self._values: dict[str, Any] = {}

    def __call__(self, /, **values: float | Tensor) -> "Epilogue":
        """The same epilogue, with these inputs bound."""
        bound = object.__new__(type(self))
        bound._definition, bound._family = self._definition, self._family
        bound._values = {**self._values, **values}
        return bound

    def __getstate__(self) -> dict[str, Any]:
        definition = self._definition._asdict() | {"derivative": self._definition.derivatives()}
        return {"definition": definition, "values": self._values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Epilogue.__init__(self, **state["definition"])
        self._values = state["values"]

    def _arguments(self, *operands: Tensor | None) -> tuple[Any, ...]:
        """The activated_linear operator's last arguments."""
        definition, values = self._definition, self._values
        if set(values) != set(definition.names()):
            raise TypeError(
                f"torchlass: this Epilogue takes the inputs {definition.names()}, but was "
                f"given {list(values)}; bind them with epilogue(name=value)"
            )
        is_grad_enabled, derivatives = torch.is_grad_enabled(), definition.derivatives()
        for name, value in values.items():
            expected, what = (
                ((int, float), "number") if name in definition.scalars else (Tensor, "tensor")
            )
            if not isinstance(value, expected):
                raise TypeError(
                    f"torchlass: the Epilogue's input {name} must be a {what}, got "
                    f"{type(value).__name__}"
                )
            is_trained = is_grad_enabled and isinstance(value, Tensor) and value.requires_grad
            if is_trained and name not in derivatives:
                raise RuntimeError(
                    f"torchlass: this Epilogue gives no gradient for its input {name}, which "
                    f"requires one; detach it, or add '{name}' to a dict of derivatives"
                )
        if (
            is_grad_enabled
            and "x" not in derivatives
            and any(t is not None and t.requires_grad for t in operands)
        ):
            raise RuntimeError(
                "torchlass: this Epilogue has no derivative, but its input, weight or bias "
                "requires grad; pass derivative=..., or use torch.no_grad()"
            )
        return (
            self._family,
            [float(values[name]) for name in definition.scalars],
            [values[name] for name in definition.row_vectors],
            [values[name].flatten() for name in definition.column_vectors],
            [values[name] for name in definition.tensors],
        )
