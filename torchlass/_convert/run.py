"""The forward of a module that has steps: it finds the plan whose assumptions hold, and runs it."""

import functools
import inspect
import itertools
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._runtime.internals import count_dispatch_modes, innermost_saving_hooks, is_tracing
from .._runtime.recomputation import as_in_forward
from .._runtime.routing import exports_to_onnx
from .classes import PLANS, derive
from .padding.blocks import PACKED
from .padding.stack import call_skipping
from .plan import plan_of, remembered_plan
from .registry import LIBRARIES
from .rules import Options
from .wrapping import in_place_of, is_outermost, rewrapped

# The compiler cannot trace the making of a plan. So that is done while it compiles, and it is given
# the plan's name. It then traces the plan's guard, which makes each assumption a guard of its own.
_compiled_plans = types.SimpleNamespace()
_names = (f"plan_{number}" for number in itertools.count())
_thread = threading.local()


def _plan_while_compiling(context: Any) -> None:
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    module = getattr(variable.realize(), "value", None)
    if module is None:
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        module = tracer.output.get_submodule(variable.module_key)
    plan = plan_of(module, module._options)
    known = (name for name, each in vars(_compiled_plans).items() if each is plan)
    _thread.name = next(known, None) or next(_names)
    setattr(_compiled_plans, _thread.name, plan)


def _latest_name() -> str:
    name: str = _thread.name
    return name


_latest_name._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _traced_run(module: Any) -> Any:
    if exports_to_onnx():
        return module._stock_class.forward
    torch._dynamo.comptime.comptime(_plan_while_compiling)
    plan = getattr(_compiled_plans, _latest_name())
    return plan.run if plan.holds(module) else module._stock_class.forward


def _forward_of(stock: type[nn.Module], options: Options) -> Callable[..., Any]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _traced_run(self)(self, *args, **kwargs)
        is_traced = is_tracing() or (args and isinstance(args[0], Proxy))
        if is_traced or (count_dispatch_modes() and exports_to_onnx()):
            # torch.jit.trace, torch.fx and ONNX are to see the stock code.
            return stock.forward(self, *args, **kwargs)
        wanted = kwargs.pop(PACKED, options)
        for plan in self.__dict__.get(PLANS, ()):
            if plan.options == wanted and plan.holds(self):
                break
        else:
            plan = remembered_plan(self, wanted)
        if innermost_saving_hooks(True) is not None:
            plan = as_in_forward(self, plan)
        return plan.run(self, *args, **kwargs)

    def skipping_padding(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return forward(self, *args, **kwargs)
        return call_skipping(self, forward, args, kwargs)

    if is_outermost(stock.forward):
        return functools.wraps(stock.forward)(rewrapped(stock.forward, forward))
    wrapper = in_place_of(stock.forward)(skipping_padding if options.skips_padding else forward)
    if options.has_head or options.skips_padding:
        # accelerate strips a model's forward of all that it can unwrap. TorchScript needs to unwrap
        # ours, but cannot compile such a model anyway.
        del wrapper.__wrapped__  # type: ignore[attr-defined]
        wrapper.__signature__ = inspect.signature(stock.forward)  # type: ignore[attr-defined]
    return wrapper


@functools.cache
def planned_class(stock: type[nn.Module], options: Options) -> type[nn.Module]:
    """The subclass that runs plans. It is cached, as wrapping policies expect one class a name."""
    members = {
        name: member for each in LIBRARIES for name, member in each.class_members(stock).items()
    }
    given = {} if options.keep_logits else {"keep_logits": False}
    given |= {"skip_padding": True} if options.skips_padding else {}
    forward = _forward_of(stock, options)
    return derive(stock, forward, _options=options, _convert_options=given, **members)
