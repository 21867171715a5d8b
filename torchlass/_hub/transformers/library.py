"""What the reader and the rules need to know of transformers' models."""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from ..._convert import classes
from ..._convert.assumptions import Assumptions
from ..._convert.graph import Node
from ..._convert.patterns import maker
from ..._convert.registry import Conventions, Decorator, LayerKind, Library
from .fp8_layers import FP8_KIND, fp8_layer_class
from .generation.attention import cached_attention
from .generation.loop import generation_members, latest_obstacles
from .padding import TEXT_MODELS, calls_sdpa, mask_makers

_CONV1D = LayerKind("nf", "nx", is_transposed=True)
# By the source and the name of the wrapper's code.
_DECORATORS = {
    ("transformers.utils.deprecation", "deprecate_kwarg", "wrapped_func"): Decorator(),
    ("transformers.utils.generic", "can_return_tuple", "wrapper"): Decorator(is_transparent=False),
    ("transformers.modeling_layers", "", "forward_with_checkpointing"): Decorator(
        is_transparent=False, is_outermost=True
    ),
    ("transformers.integrations.accelerate", "force_accelerate_hooks", "wrapped"): Decorator(),
    # It chooses the kernel hub's functions.
    ("kernels", "", "new_forward"): Decorator(),
}


def _public(module: str, name: str) -> Any:
    """A name in transformers, or None if its module is not imported, and so no model uses it."""
    return getattr(sys.modules.get(f"transformers.{module}"), name, None)


def _home_of(function: FunctionType) -> str:
    home: str = function.__globals__.get("__name__", "")
    return "kernels" if home.startswith("kernels.") else home


def _is_made_by(function: FunctionType, name: str) -> bool:
    """Whether this decorator defines it. Several in one file may give their wrappers one name."""
    codes = [function.__globals__[name].__code__] if name in function.__globals__ else []
    for code in codes:
        codes += [inner for inner in code.co_consts if inspect.iscode(inner)]
    return not name or function.__code__ in codes


def _is_kernelized(owner: str, function: str, seen: Assumptions) -> bool:
    """Whether the kernel hub's module for a function has another forward, or a hook.

    Each model has its own copy of that module, so those are checked too.
    """
    copies = f"{owner}.__dict__.get('_kernel_funcs', ())"
    names = seen.fix(f"tuple({copies})")
    modules = [function, *(f"{copies}[{name!r}]" for name in names)]
    return any(seen.decide(f"'forward' in {x}.__dict__ or {x}._forward_hooks") for x in modules)


def _resized_head(model: Any, head: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """transformers makes a new `nn.Linear` when the vocabulary changes."""
    resized = model._stock_class._get_resized_lm_head(model, head, *args, **kwargs)
    if classes.is_converted_layer(head) and type(resized) is nn.Linear:
        classes.change_class(resized, classes.layer_class(nn.Linear))
    return resized


class Transformers(Library):
    def decorator(self, function: Any) -> Decorator | None:
        if not isinstance(function, FunctionType):
            return None
        origin = _home_of(function), function.__code__.co_name
        for (home, outer, name), decorator in _DECORATORS.items():
            if origin == (home, name) and _is_made_by(function, outer):
                settings = inspect.getclosurevars(function).nonlocals
                children = settings.get("child_module_names", ())
                hooks = [f"'_hf_hook' in {{module}}._modules[{x!r}].__dict__" for x in children]
                renamed = frozenset(filter(None, [settings.get("old_name")]))
                return decorator._replace(renamed=renamed, acts_if=" or ".join(hooks) or None)
        return None

    def function_in(self, wrapper: Any, code: str, seen: Assumptions, caller: str) -> Any:
        """The kernel hub makes a module of a function, which calls it until `kernelize` runs."""
        forward = getattr(type(wrapper), "forward", None)
        if not isinstance(forward, FunctionType) or _home_of(forward) != "kernels":
            return None
        if _is_kernelized(caller, code, seen):
            return None
        return inspect.getclosurevars(forward).nonlocals.get("func")

    def class_in(self, table: Any, code: str, key: str, seen: Assumptions) -> Any:
        """Looks a key up in `ACT2FN`, whose `get` gives the class itself."""
        if type(table) is not _public("activations", "ClassInstantier"):
            return None
        seen.fix(f"type({code})")
        entry = f"{code}.get({key})"
        kind = seen.peek(entry)
        return seen.fix(entry) if isinstance(kind, type) and issubclass(kind, nn.Module) else None

    def is_setting(self, owner: object, name: str) -> bool:
        config = _public("configuration_utils", "PreTrainedConfig") or ()
        return name == "_attn_implementation" and isinstance(owner, config)

    def layer_kinds(self) -> dict[type[nn.Module], LayerKind]:
        kinds = {_public("pytorch_utils", "Conv1D"): _CONV1D, fp8_layer_class(): FP8_KIND}
        return {stock: kind for stock, kind in kinds.items() if stock is not None}

    def is_model(self, module: nn.Module) -> bool:
        return isinstance(module, _public("modeling_utils", "PreTrainedModel") or ())

    def conventions(self, module: nn.Module) -> Conventions | None:
        is_of_text = self.is_model(module) and module.main_input_name == "input_ids"
        return TEXT_MODELS if is_of_text else None

    def mask_makers(self, forward: Any) -> dict[str, Callable[..., Any]]:
        return mask_makers(forward)

    def cached_attention(self, call: Node) -> Callable[..., Any] | None:
        choice = maker(call.inputs[0], "call")
        return cached_attention if choice and maker(choice.inputs[0], ".get_interface") else None

    def takes_any_strides(self, call: Node, seen: Assumptions) -> bool:
        return bool(calls_sdpa(call, seen))

    def head_of(self, module: nn.Module) -> nn.Module | None:
        if not self.is_model(module):
            return None
        if "labels" not in inspect.signature(type(module).forward).parameters:
            return None
        try:
            head: nn.Module = module.get_output_embeddings()  # type: ignore[operator]
        except (AttributeError, NotImplementedError):
            return None
        return head if any(head is child for child in module.modules()) else None

    def loss_functions(self, attribute: str) -> tuple[Callable[..., Any], ...]:
        names = ("ForCausalLMLoss", "ForMaskedLMLoss") if attribute == "loss_function" else ()
        return tuple(filter(None, (_public("loss.loss_utils", name) for name in names)))

    def is_output_class(self, kind: Any) -> bool:
        base = _public("utils.generic", "ModelOutput")
        return base is not None and getattr(kind, "__post_init__", None) is base.__post_init__

    def class_members(self, stock: type[nn.Module]) -> dict[str, Any]:
        name = "_get_resized_lm_head"
        return ({name: _resized_head} if hasattr(stock, name) else {}) | generation_members(stock)

    def advice(self, model: nn.Module) -> Iterator[str]:
        for why in (latest_obstacles[x] for x in model.modules() if x in latest_obstacles):
            how = (
                f"called its forward for each token, as {why}"
                if why
                else "replayed a captured step"
            )
            yield f"its latest generate {how}"
