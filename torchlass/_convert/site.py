"""What a step may ask of the module that it is resolved for. Each answer becomes an assumption."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .._nn.fp8_selection import MARK
from .._nn.linear import Linear
from .._nn.quantized import QuantizedLinear
from .._plan.device import has_fp8_gemms
from .._runtime import flags
from .._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES, kernel_obstacle
from .._weights.dense import DENSE
from .._weights.format import WeightFormat
from .assumptions import Assumptions, Obstacle
from .classes import encoding_of, holders_in, is_converted_layer, layer_kinds, stock_class
from .layers import is_wrapper
from .registry import Encoding, ask
from .wrapping import is_own_forward, replacing_library

HOOKS = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
_HALVES = torch.float16, torch.bfloat16
_OWN_FORWARDS = {kind: kind.forward for kind in (Linear, QuantizedLinear)}


# A launch's argument for the step's residual. To the launch, None means that there is no residual,
# so a model's None becomes a value that it refuses, and the model's own sum raises.
RESIDUAL = "False if {1} is None else {1}"


class Launch(NamedTuple):
    """A step, made ready for one module."""

    # It returns the step's outputs, or None with nothing done if it cannot take these tensors.
    run: Callable[..., Any]
    # Code for its arguments, in which `{0}`, `{1}` and so on are the step's inputs.
    arguments: list[str]
    # For `explain`, which leaves out a step that has none.
    description: str | None


class Step(Protocol):
    """What a rule puts in the place of some nodes. Its text is what `explain` calls it.

    A step may also have these attributes:

    `is_incidental`: it does not by itself justify giving the module a plan.

    `is_shortcut`: it is an optional improvement on the nodes inside it. `explain` lists the steps
    among those too, and `padding/` examines those nodes in its place.

    `copies_input`: rules/saving.py sets it if other code may change one of the step's first
    `saved_inputs` inputs (one by default) before backward reads them.
    """

    def resolve(self, site: "Site") -> Launch:
        """Makes its launch for one module, or raises `Obstacle` if its nodes must run instead."""


@dataclass(frozen=True)
class LayerFacts:
    label: str
    format: WeightFormat
    outputs: int
    inputs: int
    # What it multiplies in without autocast. Most frozen formats have None, for their input's.
    dtype: torch.dtype | None
    # Code for each field of its `Layer`. `dropped` has the adapter's dropout itself, as a
    # probability or a module, which `launches.dropping` applies.
    fields: tuple[str, ...]
    is_marked_fp8: bool = False
    adapter: Tensor | None = None
    drops_input: bool = False
    # Whether its result has its input's dtype under autocast too.
    casts_back: bool = False

    @property
    def is_plain(self) -> bool:
        return self.format is DENSE and self.adapter is None and not self.is_marked_fp8

    @property
    def row(self) -> str:
        return f"({', '.join(self.fields)})"


def require_unhooked(module: str, seen: Assumptions) -> None:
    """Assumes that calling the module runs only its class's forward, or raises `Obstacle`."""
    label, is_hooked = seen.label(module), " or ".join(f"{module}._{name}" for name in HOOKS)
    is_compiled = f"{module}._compiled_call_impl is not None"
    is_replaced = f"'forward' in {module}.__dict__"
    if seen.peek(is_bare := f"not ({is_hooked} or {is_compiled} or {is_replaced})"):
        return seen.require(is_bare, module)
    if seen.decide(is_hooked):
        raise Obstacle(f"{label} is hooked")
    if seen.decide(is_compiled):
        raise Obstacle(f"{label} is compiled by itself")
    seen.require(is_replaced)
    if seen.decide(f"{seen.scope.name_of(is_own_forward)}({module}.forward, {module})"):
        return
    if not ask(lambda library: library.leaves_forward_alone(module, seen)):
        library = replacing_library(seen.modules[module])
        raise Obstacle(
            f"{library} has replaced the forward of {label}" if library else f"{label} is hooked"
        )


def has_global_hook() -> bool:
    return any(getattr(torch_modules, f"_global_{name}") for name in HOOKS)


def require_no_global_hook(seen: Assumptions) -> None:
    home = seen.scope.name_of(torch_modules)
    if seen.decide(" or ".join(f"{home}._global_{name}" for name in HOOKS)):
        raise Obstacle("every module is hooked")


class Site:
    def __init__(self, seen: Assumptions, gathers: bool = False) -> None:
        """With `gathers`, sharded weights count as the whole ones that they will be in a call."""
        self.seen, self.gathers, name_of = seen, gathers, seen.scope.name_of
        # The device and the dtype of the module's first parameter.
        self.device: torch.device | None = None
        self.usual_dtype = torch.bfloat16
        parameters = seen.modules["self"].named_parameters()
        first = next(parameters, None)
        # A quantised weight does not tell the model's dtype, even if it is stored as floats.
        encoded = set(map(id, holders_in(seen.modules["self"].modules())))
        if first is not None and (first[1].dtype not in KERNEL_DTYPES or id(first[1]) in encoded):
            halves = (x for x in parameters if x[1].dtype in _HALVES and id(x[1]) not in encoded)
            first = next(halves, first)
        if first is None:
            seen.require("next(self.parameters(), None) is None")
        else:
            *path, name = first[0].split(".")
            owner = "self"
            for part in path:
                owner = seen.child(owner, part)
            self.device, dtype = seen.fix(
                f"((_t := {owner}._parameters[{name!r}]).device, _t.dtype)"
            )
            if dtype.is_floating_point and dtype.itemsize > 1 and id(first[1]) not in encoded:
                self.usual_dtype = dtype
        kind = "cuda" if self.device is None or self.device.type == "cuda" else "cpu"
        self.autocast: torch.dtype | None = None
        if seen.decide(f"{name_of(torch.is_autocast_enabled)}({kind!r})"):
            self.autocast = seen.fix(f"{name_of(torch.get_autocast_dtype)}({kind!r})")
        is_invariant = seen.decide(f"{name_of(flags.current)}.batch_invariant")
        self.config = flags.INVARIANT if is_invariant else ""
        self._layers: dict[str, LayerFacts] = {}

    def require_kernels(self, dtype: torch.dtype) -> None:
        name_of = self.seen.scope.name_of
        if self.device is None:
            return
        code = f"{name_of(kernel_obstacle)}({name_of(self.device)}, {name_of(dtype)})"
        if not self.seen.decide(f"{code} is None"):
            raise Obstacle(self.seen.peek(code).replace("the input is", "the weights are"))

    def has_fp8_gemms(self) -> bool:
        index = self.device.index if self.device and self.device.type == "cuda" else -1
        return self.seen.decide(f"{self.seen.scope.name_of(has_fp8_gemms)}({index or 0})")

    def tensor(self, code: str, label: str) -> Any:
        """Evaluates the code, which must give None or a tensor that a kernel can read.

        The tensor's type, dtype, device, shape and layout are assumed, but never its values.
        """
        seen = self.seen
        if (tensor := seen.peek(code)) is None:
            return seen.fix(code)
        is_plain = f"type(_t := {code}) in {seen.scope.name_of(PLAIN_TYPES)}"
        if not (seen.peek(is_plain) or (self.gathers and type(tensor).__name__ == "DTensor")):
            raise Obstacle(f"{label} is a {seen.fix(f'type({code})').__name__}")
        # One line, since it is checked for every tensor on every call.
        facts = f"({is_plain}, _t.dtype, _t.device, _t.shape, _t.layout)"
        _, dtype, device, _, layout = found = seen.peek(facts)
        is_usual = type(tensor) in (Tensor, nn.Parameter) and layout is torch.strided
        seen.require(f"{facts} == {seen.scope.name_of(found)}", code if is_usual else None)
        if dtype not in KERNEL_DTYPES or layout is not torch.strided:
            raise Obstacle(f"{label} is {dtype if layout is torch.strided else 'sparse'}")
        if device != self.device:
            raise Obstacle(f"{label} is on {device}, and other weights on {self.device}")
        return tensor

    def parameter(self, module: str, name: str) -> tuple[str, Any]:
        label = f"the {name} of {self.seen.label(module)}"
        # If the parameter exists, the assumptions about its tensor already check that.
        if name not in self.seen.modules[module]._parameters:
            self.seen.require(f"{name!r} not in {module}._parameters")
            raise Obstacle(f"{label} is computed")
        code = f"{module}._parameters[{name!r}]"
        return code, self.tensor(code, label)

    def layer(self, module: str) -> LayerFacts:
        if module not in self._layers:
            require_unhooked(module, self.seen)
            is_wrapped = is_wrapper(self.seen.modules[module])
            self._layers[module] = self._wrapped(module) if is_wrapped else self._plain(module)
        return self._layers[module]

    def _require_readable(self, module: str, encoding: Encoding) -> None:
        seen, layer, label = self.seen, self.seen.modules[module], self.seen.label(module)
        name_of = seen.scope.name_of
        test = f"{name_of(encoding.obstacle)}({module})"
        if encoding.obstacle and not seen.decide(f"{test} is None"):
            raise Obstacle(f"{label} keeps its own forward: {seen.peek(test)}")
        holders = set(map(id, encoding.holders_of(layer)))
        for name, tensor in layer._parameters.items():
            if tensor is None or name.endswith(("bias", "shape")):
                continue
            code = f"{module}._parameters[{name!r}]"
            is_local = f"{code}.device == {name_of(self.device)}"
            if id(tensor) not in holders:
                is_local = f"type({code}) in {name_of(PLAIN_TYPES)} and {is_local}"
            if not seen.decide(is_local) and not self.gathers:
                raise Obstacle(f"the weight of {label} is sharded, or on another device")

    def _plain(self, module: str) -> LayerFacts:
        seen, layer, label = self.seen, self.seen.modules[module], self.seen.label(module)
        name_of, own = seen.scope.name_of, seen.fix(f"type({module})")
        expected = _OWN_FORWARDS.get(own) or getattr(own, "_own_forward", None)
        if not is_converted_layer(layer) or not seen.decide(
            f"{name_of(own)}.forward is {name_of(expected)}"
        ):
            raise Obstacle(f"{label} is not a converted layer")
        kind, (bias_code, bias) = layer_kinds()[stock_class(own)], self.parameter(module, "bias")
        others = bias_code if bias is not None else "None", "None", "None", "None", "1.0"
        if encoding := encoding_of(layer):
            self._require_readable(module, encoding)
            outputs, inputs = seen.fix(f"({module}.{kind.outputs}, {module}.{kind.inputs})")
            fields = f"{name_of(encoding.weight_of)}({module})", *others
            casts = encoding.compute_dtype is not None
            dtype = seen.fix(f"{module}.{encoding.compute_dtype}") if casts else None
            return LayerFacts(
                label, encoding.format, outputs, inputs, dtype, fields, casts_back=casts
            )
        code, weight = self.parameter(module, "weight")
        if weight is None or weight.dim() != 2 or weight.numel() == 0:
            raise Obstacle(f"the weight of {label} is sharded or empty")
        outputs, inputs = reversed(weight.shape) if kind.is_transposed else weight.shape
        if bias is not None and (
            bias.shape != (outputs,) or not (self.autocast or bias.dtype is weight.dtype)
        ):
            raise Obstacle(f"the bias of {label} does not fit its weight")
        fields = code + ".t()" * kind.is_transposed, *others
        is_marked = seen.decide(f"{MARK!r} in {module}.__dict__")
        return LayerFacts(label, DENSE, outputs, inputs, weight.dtype, fields, is_marked)

    def _wrapped(self, module: str) -> LayerFacts:
        seen, label = self.seen, self.seen.label(module)
        found = ask(lambda library: library.unwrap_layer(module, seen))
        assert found is not None
        base, adapter = replace(self.layer(found[0]), label=label), found[1]
        if adapter is None:
            return base
        codes, matrices = [], []
        for part in (adapter.down, adapter.up):
            require_unhooked(part, self.seen)
            is_plain = seen.fix(f"type({part})") in (nn.Linear, Linear)
            if not is_plain or self.parameter(part, "bias")[1] is not None:
                raise Obstacle(f"the adapter of {label} is wrapped, or has a bias")
            code, matrix = self.parameter(part, "weight")
            codes.append(code)
            matrices.append(matrix)
        dropout = self._dropout(adapter.dropout)
        fields = *base.fields[:2], *codes, dropout or "None", adapter.scale
        return replace(base, fields=fields, adapter=matrices[0], drops_input=bool(dropout))

    def _dropout(self, module: str) -> str | None:
        """Code for its probability, or for a module that must be called. None if it is idle."""
        seen = self.seen
        if (kind := seen.fix(f"type({module})")) not in (nn.Dropout, nn.Identity):
            return module
        try:
            require_unhooked(module, seen)
        except Obstacle:
            return module
        if kind is nn.Identity or not seen.decide(f"{module}.training and {module}.p != 0"):
            return None
        return module if seen.decide(f"{module}.inplace") else f"{module}.p"
