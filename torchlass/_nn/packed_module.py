"""Modules that hold packed weights, under the names that compressed-tensors gives them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._runtime.routing import is_plain
from .._weights.packed import PackedWeight
from . import decoded

SUFFIXES = ("_scale", "_packed", "_zero_point", "_shape")
# It stays on a module that was ever packed, whose model's config may therefore be out of date.
WAS_PACKED = "_was_packed"
# An attribute with the reason why a module is not packed, for `explain`.
NOT_QUANTIZED = "_not_quantized_as"
# Each is called with the name and value of any attribute, but a weight, set on a packed module.
ATTRIBUTE_OBSERVERS: list[Callable[[str, Any], None]] = []
_STORED_DTYPES = (torch.int32, torch.float8_e4m3fn, torch.int64)


def stored(tensors: Mapping[str, Any], name: str, bits: int, depth: int) -> PackedWeight:
    """From a module's parameters, or from a state dict, where FP8 values have the weight's name."""
    values = tensors.get(f"{name}_packed")
    if values is None:
        values = tensors[name]
    if values.dtype not in _STORED_DTYPES:
        # FSDP's mixed precision widens FP8, exactly.
        values = values.to(torch.float8_e4m3fn)
    return PackedWeight(
        values, tensors[f"{name}_scale"], tensors.get(f"{name}_zero_point"), bits, depth
    )


def parameters_for(name: str, weight: PackedWeight, shape: Tensor) -> dict[str, nn.Parameter]:
    """The scales come first, as a model's dtype is read off its first floating-point parameter."""
    has_shape = not weight.values.is_floating_point()
    tensors = weight.scales, weight.values, weight.zero_points, shape if has_shape else None
    return {
        name + suffix: nn.Parameter(tensor, False)
        for suffix, tensor in zip(SUFFIXES, tensors, strict=True)
        if tensor is not None
    }


def transform(
    module: nn.Module, kind: type, parameters: Mapping[str, Any], attributes: Mapping[str, Any]
) -> None:
    """Gives it this class and only these parameters, and sets or, for None, removes attributes.

    An interruption such as Ctrl-C finds all of that done or none of it.
    """

    def commit() -> None:
        module._parameters.clear()
        module._parameters.update(parameters)
        for name, value in attributes.items():
            vars(module).pop(name, None)
            vars(module).update({} if value is None else {name: value})
        PackedModule.change_class(module, kind)

    try:
        commit()
    except BaseException:
        commit()
        raise


class PackedModule(nn.Module):
    """Each weight is several frozen parameters, and its own name gives a `DecodedWeight`.

    Only a `state_dict` has FP8 values under that name. A parameter that had it would be taken for
    the weight.
    """

    bits: int
    packed_names: tuple[str, ...] = ()
    # Those of them that required a gradient before they were packed.
    was_trainable: tuple[str, ...] = ()
    _unpacked_class: ClassVar[type[nn.Module]]
    # `_hub/quantizing.py` sets this to `_convert`'s function, which this folder may not import.
    change_class: ClassVar[Callable[[nn.Module, Any], None]]

    def depth_of(self, name: str) -> int:
        raise NotImplementedError

    def packed_weight(self, name: str) -> PackedWeight:
        return stored(self._parameters, name, self.bits, self.depth_of(name))

    def unpacking_obstacle(self) -> str | None:
        tensors: list[Any] = [self._parameters[f"{name}_packed"] for name in self.packed_names]
        if "_is_fsdp_managed_module" in vars(self) or not all(map(is_plain, tensors)):
            return "it is sharded; do this before sharding, or load its state into a whole model"
        if "_is_replica" in vars(self):
            return "it is one of DataParallel's replicas"
        is_offloaded = "_hf_hook" in vars(self) and any(tensor.is_meta for tensor in tensors)
        return "it is offloaded; remove accelerate's hooks first" if is_offloaded else None

    def unpack(self, trainable: tuple[str, ...] = (), /, **weights: Tensor) -> None:
        """Makes it a plain module, with these weights or else with its own, decoded.

        Rounding a changed weight again would lose small changes, such as an adapter's.
        """
        if obstacle := self.unpacking_obstacle():
            raise RuntimeError(f"torchlass: this quantised weight cannot change, as {obstacle}")
        own: dict[str, Tensor] = {}
        parameters: dict[str, Any] = {}
        with torch.inference_mode(False), torch.no_grad():
            for name in self.packed_names:
                if name not in weights or decoded.find_storage(self, name):
                    weight = self.packed_weight(name)
                    own[name] = weight.decoded(weight.scales.dtype).contiguous()
                new = weights[name] if name in weights else own[name]
                is_given = isinstance(new, nn.Parameter)
                parameters[name] = new if is_given else nn.Parameter(new, name in trainable)
        packed = {name + suffix for name in self.packed_names for suffix in SUFFIXES}
        parameters |= {name: p for name, p in self._parameters.items() if name not in packed}
        attributes: dict[str, Any] = dict.fromkeys(
            ("bits", "packed_names", "packed_depths", "was_trainable")
        )
        attributes[NOT_QUANTIZED] = "its weight was changed or made trainable"
        transform(self, self._unpacked_class, parameters, attributes)
        for name, values in own.items():
            decoded.detach_aliases(self, name, values)

    def __getattr__(self, name: str) -> Any:
        if name not in self.packed_names:
            return super().__getattr__(name)
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            # A compiler drops the decoding if only the dtype or the shape is used.
            weight = self.packed_weight(name)
            return weight.decoded(weight.scales.dtype)
        return decoded.weight_of(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.packed_names:
            self._assign(name, value)
        elif isinstance(value, Tensor) and "_is_replica" in vars(self):
            # DataParallel gives its replicas their tensors as plain attributes.
            self._parameters[name] = value  # type: ignore[assignment]
        else:
            for observer in ATTRIBUTE_OBSERVERS:
                observer(name, value)
            super().__setattr__(name, value)

    def _assign(self, name: str, value: Any) -> None:
        if isinstance(value, decoded.DecodedWeight):
            if value.is_all_of(self, name) and not value.requires_grad:
                return
            value = nn.Parameter(value.decode(), value.requires_grad)
        if not isinstance(value, nn.Parameter):
            raise TypeError(f"torchlass: {name} must be a Parameter, got {type(value).__name__}")
        self.unpack(**{name: value})

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        """Only plain weights can be trained."""
        if requires_grad:
            self.unpack()
        else:
            self.was_trainable = ()
        return nn.Module.requires_grad_(self, requires_grad)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Packed values follow a move to another device, but not a cast such as `half()`."""

        def move(tensor: Tensor) -> Tensor:
            if tensor.dtype in _STORED_DTYPES and is_plain(tensor):
                sample = fn(tensor.new_empty(0))
                if sample.dtype is not tensor.dtype:
                    return tensor.to(sample.device)
            return fn(tensor)

        return super()._apply(move, recurse)

    def _holds_floats(self, name: str) -> bool:
        values: Any = self._parameters[f"{name}_packed"]
        return bool(values.is_floating_point())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in filter(self._holds_floats, self.packed_names):
            destination[prefix + name] = destination.pop(f"{prefix}{name}_packed")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """A plain weight, which comes without scales, is written like any other."""
        for name in self.packed_names:
            key = prefix + name
            if key not in state_dict:
                continue
            if f"{key}_scale" not in state_dict and state_dict[key].element_size() > 1:
                self.unpack()
                return self._load_from_state_dict(state_dict, prefix, *others)
            if self._holds_floats(name):
                state_dict[f"{key}_packed"] = state_dict.pop(key)
        return super()._load_from_state_dict(state_dict, prefix, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if WAS_PACKED not in state:
            transform(self, type(self), *upgraded(self._parameters, self.packed_names))


def upgraded(
    parameters: Mapping[str, Any], names: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The parameters and new attributes of a module from an older pickle."""
    renamed = {name + "_packed" * (name in names): p for name, p in parameters.items()}
    return renamed, {WAS_PACKED: True, "was_trainable": names}


class PackedStack(PackedModule):
    """The first base of a class that is derived for a module with batches of weights."""

    packed_depths: tuple[int, ...]

    def __init_subclass__(cls) -> None:
        """Keeps the stock class's own `__init_subclass__` from running."""

    def depth_of(self, name: str) -> int:
        return self.packed_depths[self.packed_names.index(name)]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return new_stack, (self._unpacked_class,), self.__getstate__()


@functools.cache
def stack_class(stock: Any) -> type[PackedStack]:
    """The name stays, because wrapping and placement policies match on it."""
    members = {"_unpacked_class": stock, "__module__": stock.__module__}
    return type(stock.__name__, (PackedStack, stock), members)


def new_stack(stock: Any) -> PackedStack:
    """Pickles name this."""
    return object.__new__(stack_class(stock))
