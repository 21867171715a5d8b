"""The private names of torch that the kernels' routing and the fusions cannot do without.

A release of torch may drop any of them. Every call then goes to torch's own ops, and says why.
"""

import importlib
from typing import Any

import torch

_missing: list[str] = []


def _absent(*_: object) -> None:
    """Stands in for a missing name, so that the modules which hold it still load and run."""


def _find(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        _missing.append(f"{module}.{name}")
        return _absent


FakeTensor = _find("torch._subclasses.fake_tensor", "FakeTensor")
FunctionalTensor = _find("torch._subclasses.functional_tensor", "FunctionalTensor")
any_requires_grad = _find("torch._C", "_any_requires_grad")
are_transforms_active = _find("torch._C", "_are_functorch_transforms_active")
count_transforms = _find("torch._C._functorch", "get_dynamic_layer_stack_depth")
without_transforms = _find("torch._functorch.pyfunctorch", "temporarily_clear_interpreter_stack")
is_tracing = _find("torch._C", "_is_tracing")
count_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
count_function_modes = _find("torch._C", "_len_torch_function_stack")
keeps_graph = _find("torch._C._autograd", "_get_current_graph_task_keep_graph")
has_kernel_for = _find("torch._C", "_dispatch_has_kernel_for_dispatch_key")
innermost_saving_hooks = _find("torch._C._autograd", "_top_saved_tensors_default_hooks")
is_batched = _find("torch._C._functorch", "is_batchedtensor")
is_legacy_batched = _find("torch._C._functorch", "is_legacy_batchedtensor")
running_node = _find("torch._C", "_current_autograd_node")
stock_linear = _find("torch._C._nn", "linear")

# These change, so each use reads them from their own module.
_find("torch.autograd.forward_ad", "_current_level")
for _kind in ("forward", "forward_pre", "backward", "backward_pre"):
    _find("torch.nn.modules.module", f"_global_{_kind}_hooks")

obstacle = f"torch {torch.__version__} has no {', '.join(_missing)}" if _missing else None
