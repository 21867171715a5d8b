"""Which models and calls may have a captured step. Python does not run in a replay."""

import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...._convert.assumptions import Obstacle
from ...._convert.classes import encoding_of, holders_in, stock_forward
from ...._convert.site import HOOKS, has_global_hook
from ...._convert.wrapping import is_own_forward
from ...._ops.block.nodes import autocast_dtype
from ...._runtime import flags
from ...._runtime.routing import KERNEL_DTYPES, PLAIN_TYPES, kernel_obstacle

# Their forwards keep no state on the host.
_TRUSTED = frozenset({"torch", "torchlass", "transformers", "peft", "kernels"})
_hooks_of = operator.itemgetter(*(f"_{name}" for name in HOOKS))


def _library_of(function: Any) -> str:
    home: str = getattr(function, "__globals__", {}).get("__name__", "")
    return home.partition(".")[0]


def _require_trusted(kind: type[nn.Module]) -> None:
    forward = stock_forward(kind)
    while forward is not None and _library_of(forward) in _TRUSTED:
        if not hasattr(forward, "__wrapped__"):
            return
        forward = forward.__wrapped__
    raise Obstacle(f"the forward of {kind.__name__} is not one of transformers, PEFT or torch")


def _runs_our_forward(module: nn.Module) -> bool:
    """Whether it is a layer of few bits whose stock forward will not be called."""
    encoding = encoding_of(module)
    if encoding is None or encoding.obstacle is None or encoding.obstacle(module):
        return False
    kind: Any = type(module)
    return kind.forward is kind._own_forward


def _passes_on(forward: Any, module: nn.Module) -> bool:
    """Whether this forward only calls the module's own.

    accelerate's mixed precision only sets autocast, and TRL's head acts only when asked to.
    """
    if is_own_forward(forward, module):
        return True
    wrapper, inner = getattr(forward, "__func__", forward), None
    if _library_of(wrapper) == "trl":
        inner = inspect.getclosurevars(wrapper).nonlocals.get("original_forward")
    elif _library_of(wrapper) in ("accelerate", "torch"):
        inner = vars(module).get("_original_forward")
    return inner is not None and inner is not forward and _passes_on(inner, module)


def _only_marks_inputs(hook: Any) -> bool:
    """Whether it is checkpointing's hook, which makes the embeddings' output require a gradient."""
    return _library_of(hook) in _TRUSTED and hook.__name__.startswith("make_inputs_require_grad")


def _require_replayable(module: nn.Module) -> None:
    state, name = vars(module), type(module).__name__
    is_hooked = not all(
        map(_only_marks_inputs, itertools.chain(*map(dict.values, _hooks_of(state))))
    )
    if is_hooked or ("forward" in state and not _passes_on(state["forward"], module)):
        raise Obstacle(f"a {name} of it is hooked")
    if state.get("_compiled_call_impl") is not None:
        raise Obstacle(f"a {name} of it is compiled")
    if isinstance(module, nn.Dropout) and module.training and module.p:
        raise Obstacle("it has dropout, and is in training mode")
    if any(kind in str(state.get("rope_type", "")) for kind in ("dynamic", "longrope")):
        raise Obstacle("its RoPE changes with the length")


def tensors_of(modules: list[nn.Module]) -> list[Tensor]:
    held = (x for m in modules for x in (*m._parameters.values(), *m._buffers.values()))
    beside = (x for holder in holders_in(modules) for x in vars(holder).values())
    return [tensor for tensor in (*held, *beside) if isinstance(tensor, Tensor)]


def snapshot_of(modules: list[nn.Module]) -> "Snapshot":
    return Snapshot([*modules, *holders_in(modules)], tensors_of(modules))


def require_covered(modules: list[nn.Module]) -> torch.device:
    """Raises unless a model with these modules can be captured. Returns its one device."""
    if not flags.current.graphs or flags.current.batch_invariant:
        raise Obstacle("batch_invariant=True" if flags.current.graphs else "graphs=False")
    if has_global_hook():
        raise Obstacle("every module is hooked")
    for kind in dict.fromkeys(type(x) for x in modules if not _runs_our_forward(x)):
        _require_trusted(kind)
    for module in modules:
        _require_replayable(module)
    tensors = tensors_of(modules)
    device, kinds = tensors[0].device, {*PLAIN_TYPES, nn.Buffer, *map(type, holders_in(modules))}
    if any(x.device != device or type(x) not in kinds for x in tensors):
        raise Obstacle("its weights are sharded, offloaded or on several devices")
    first = next((x for x in tensors if x.dtype in KERNEL_DTYPES), tensors[0])
    if why := kernel_obstacle(device, autocast_dtype(first) or first.dtype):
        raise Obstacle(why.replace("the input is", "its weights are"))
    if device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
        raise Obstacle("torch's allocator is not the native one")
    return device


def are_transformers_own(callbacks: Iterable[Any]) -> bool:
    """Any other code that runs between tokens might change the model, or look at the cache."""
    return all(
        type(each).__module__.startswith("transformers.")
        and not any(map(inspect.isroutine, getattr(each, "__dict__", {}).values()))
        for each in callbacks
    )


class Snapshot:
    """Some objects' attributes, and their tensors' addresses and versions."""

    def __init__(self, owners: list[Any], tensors: list[Tensor]) -> None:
        states = [vars(owner) for owner in owners]
        inner = [x for state in states for x in state.values() if isinstance(x, dict) and x]
        hooks = [x for state in states if "_forward_hooks" in state for x in _hooks_of(state)[:2]]
        self._dicts, self._tensors = [*states, *inner, *hooks], tensors
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        # This keeps their identities from being reused.
        self._kept = [*self._values()]
        self._first = self._now()

    def _values(self) -> Iterable[Any]:
        return itertools.chain.from_iterable(map(dict.values, self._dicts))

    def _now(self) -> list[Any]:
        versions = map(operator.attrgetter("_version"), self._versioned)
        return [*map(id, self._values()), *map(Tensor.data_ptr, self._tensors), *versions]

    def holds(self) -> bool:
        return self._now() == self._first
