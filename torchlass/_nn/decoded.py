"""The tensor that stands for a packed weight: it decodes on use, and a write unpacks its module."""

import functools
import weakref
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._weights.packed import PackedWeight


class Owner(Protocol):
    def packed_weight(self, name: str) -> PackedWeight: ...

    def unpack(self, **weights: Tensor) -> None: ...

    def get_parameter(self, target: str) -> torch.nn.Parameter: ...


class Storage:
    """What all aliases of one weight share: its owner's packed values, or later a plain tensor."""

    def __init__(self, owner: Owner, name: str) -> None:
        self.owner, self.name = owner, name
        self.plain: Tensor | None = None

    def read(self, start: int, end: int) -> tuple[Tensor, int]:
        """A tensor that covers these bytes, and the offset of its first."""
        if self.plain is not None:
            return self.plain, 0
        weight, first = self.owner.packed_weight(self.name), 0
        if weight.values.dim() == 3:
            # A loop over experts must not decode all of them for each one.
            size = weight.size(0) * weight.depth * weight.scales.itemsize
            weight, first = weight.batch(start // size, -(-end // size)), start - start % size
        return weight.decoded(weight.scales.dtype).contiguous(), first

    def writable(self) -> Tensor:
        if self.plain is None:
            self.owner.unpack()
        assert self.plain is not None
        return self.plain


# A storage holds its owner, so the owner's id is not reused while the entry lasts.
_storages: weakref.WeakValueDictionary[tuple[int, str], Storage] = weakref.WeakValueDictionary()


def weight_of(owner: Owner, name: str) -> "DecodedWeight":
    _watch_data_assignments()
    weight = owner.packed_weight(name)
    storage = _storages.setdefault((id(owner), name), Storage(owner, name))
    shape = *weight.values.shape[:-1], weight.depth
    layout = torch.empty(shape, dtype=weight.scales.dtype, device="meta")
    decoded: DecodedWeight = DecodedWeight(storage, layout, weight.values.device)
    decoded.is_attribute = True
    return decoded


def find_storage(owner: Owner, name: str) -> Storage | None:
    """None if no alias of this packed weight is alive."""
    return _storages.get((id(owner), name))


def detach_aliases(owner: Owner, name: str, values: Tensor) -> None:
    """From now on they read and write these values, and no longer ask the owner."""
    if storage := find_storage(owner, name):
        storage.plain = values
        del _storages[id(owner), name]


class DecodedWeight(Tensor):
    """A packed weight or a view of it, with the dtype and shape that it decodes to."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    _shared: Storage
    # A meta tensor with the same sizes, strides and offset.
    _layout: Tensor
    # Whether this is `module.weight` itself, and not an alias that was made from it.
    is_attribute = False

    @staticmethod
    def __new__(cls: Any, storage: Storage, layout: Tensor, device: torch.device) -> Any:
        self: Any = Tensor._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=layout.dtype,
            device=device,
        )
        self._shared, self._layout = storage, layout
        return self

    def _within(self, whole: Tensor, first: int) -> Tensor:
        flat = whole.view(-1).view(self.dtype)
        offset = flat.storage_offset() + self._layout.storage_offset() - first // self.itemsize
        return flat.as_strided(self.shape, self._layout.stride(), offset)

    def decode(self) -> Tensor:
        start = int(self._layout.storage_offset())
        last = sum((size - 1) * step for size, step in zip(self.shape, self.stride(), strict=True))
        if self.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        # In bytes, since a view may have another dtype than the weight.
        span = start * self.itemsize, (start + last + 1) * self.itemsize
        return self._within(*self._shared.read(*span))

    def is_all_of(self, owner: Owner, name: str) -> bool:
        """Whether it is the whole of this weight, which is still packed."""
        return self._shared is find_storage(owner, name) and self.is_set_to(weight_of(owner, name))

    def is_set_to(self, tensor: Tensor) -> bool:
        return bool(
            isinstance(tensor, DecodedWeight)
            and self._shared is tensor._shared
            and (self.shape, self.stride(), self.dtype)
            == (tensor.shape, tensor.stride(), tensor.dtype)
            and self._layout.storage_offset() == tensor._layout.storage_offset()
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Inference mode passes `to` and `reshape` whole, and they may or may not be views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func.is_view and isinstance(source := args[0], cls):
            with torch.inference_mode(source.is_inference()):
                layouts = func(source._layout, *args[1:], **kwargs)
                return tree_map_only(
                    Tensor, lambda layout: cls(source._shared, layout, source.device), layouts
                )

        schema = func._schema.arguments
        named = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
        outputs = [named.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
        written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, cls)]
        if written and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"torchlass: {func} cannot reshape a quantised weight in place")
        for tensor in written:
            tensor._shared.writable()
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs))
        return func(*args, **kwargs)

    def _set_data(self, value: Tensor) -> None:
        if self.is_set_to(value):
            return
        if not self.is_attribute:
            raise RuntimeError("torchlass: assign to the `data` of the module's weight itself")
        owner, name = self._shared.owner, self._shared.name
        value = plain(value)
        if self._shared.plain is None:
            owner.unpack(**{name: value})
        else:
            owner.get_parameter(name).data = value
        # Other aliases keep the old values, as they do with a plain tensor.
        self._shared = Storage(owner, name)
        self._shared.plain = value.contiguous()

    data = property(Tensor.detach, _set_data)

    def requires_grad_(self, mode: bool = True) -> Any:
        if not self.is_attribute:
            return super().requires_grad_(mode)
        if mode:
            self._shared.writable()
        owner = self._shared.owner
        is_packed = self._shared.plain is None
        return self if is_packed else owner.get_parameter(self._shared.name).requires_grad_(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def data_ptr(self) -> int:
        raise RuntimeError("torchlass: a quantised weight has no address; take that of its clone()")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decode().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.decode().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decode())


def plain(tensor: Tensor) -> Tensor:
    return tensor.decode() if isinstance(tensor, DecodedWeight) else tensor.detach()


@functools.cache
def _watch_data_assignments() -> torch.library.Library:
    """Decodes the weight in `tensor.data = weight`, which would otherwise take a null pointer.

    All that torch asks on the way is whether the two are compatible, and it answers that before
    any subclass's dispatch. Only this key, which subclasses carry, comes earlier.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(tensor: Tensor, source: Tensor) -> Any:
        if isinstance(source, DecodedWeight):
            vars(torch._C.TensorBase)["data"].__set__(source, source.decode())
        return operator.decompose(tensor, source)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, is_compatible, "PythonTLSSnapshot")
    return library
