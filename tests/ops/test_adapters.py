"""The adapters of layers that share an input, as one."""

import pytest
import torch

from support.branches import run_branch
from support.checking import as_float64, assert_exact, embed, integers
from support.converting import Gemms
from torchlass._weights.format import Layer

TOKENS, DEPTH, WIDTHS = 70, 40, (48, 16, 24)


def sparse(*shape, **options):
    """No sum of their products needs more than bfloat16's bits."""
    values = integers(*shape, **options).sign()
    return values * (torch.rand_like(values) < 0.2)


def layers_of(ranks, device, dtype=torch.float32, drops=()):
    layers = []
    for index, (width, rank) in enumerate(zip(WIDTHS, ranks, strict=False)):
        layer = Layer(sparse(width, DEPTH, device=device))
        if rank:
            down, up = (
                sparse(*s, dtype=dtype, device=device) for s in ((rank, DEPTH), (width, rank))
            )
            dropped = sparse(TOKENS, DEPTH, dtype=dtype, device=device) if index in drops else None
            own = embed(down, offset=1), embed(up, transposed=True), dropped
            own = [t if t is None else t.detach().requires_grad_() for t in own]
            layer = Layer(layer.weight, None, *own, 2.0**index / 2)
        layers.append(layer)
    return layers


def in_float64(x, layer):
    weight, _, *adapter, scale = layer
    down, up, dropped = (t if t is None else t.double() for t in adapter)
    output = x.double() @ weight.double().T
    if down is None:
        return output
    return output + scale * (x.double() if dropped is None else dropped) @ down.T @ up.T


def check(layers, device, used=(0, 1, 2)):
    x = sparse(TOKENS, DEPTH, device=device).requires_grad_()
    leaves = [x, *(t for layer in layers for t in layer[2:5] if t is not None and t.requires_grad)]
    results = []
    grads = [sparse(TOKENS, width, device=device) for width in WIDTHS]
    for outputs in (run_branch(x, layers), [in_float64(x, layer) for layer in layers]):
        chosen = [(y, grads[i].to(y.dtype)) for i, y in enumerate(outputs) if i in used]
        ys, given = zip(*chosen, strict=True)
        results.append([*outputs, *torch.autograd.grad(ys, leaves, given, allow_unused=True)])
    for ours, exact in zip(*results, strict=True):
        if exact is None:
            assert ours is None
        else:
            assert_exact(ours, *as_float64(exact))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("ranks", [(16,), (1,), (8, 8), (3, 13, 8), (4, 0, 4), (0, 0, 70)])
def test_any_ranks_and_strides(ranks, dtype, device):
    check(layers_of(ranks, device, dtype), device)


@pytest.mark.parametrize("drops", [(0, 1, 2), (1,), (0, 2)])
def test_some_with_dropout(drops, device):
    check(layers_of((3, 13, 8), device, drops=drops), device)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 2)])
def test_outputs_that_nothing_uses(used, device):
    check(layers_of((4, 0, 12), device), device, used)


@pytest.mark.parametrize("frozen", [(0, 2, 4), (1, 3, 5), (0, 1), (1, 2, 5), range(6)])
def test_frozen_matrices(frozen, device):
    layers = layers_of((3, 13, 8), device)
    for index in frozen:
        layers[index // 2][2 + index % 2].requires_grad_(False)
    check(layers, device)


def test_they_share_each_gemm(device):
    x, layers = sparse(TOKENS, DEPTH, device=device), layers_of((8, 8, 8), device)
    with Gemms() as gemms:
        torch.cat(run_branch(x.requires_grad_(), layers), -1).sum().backward()
    assert gemms.counts == {"plain": 2, "adapted_linears": 1, "products": 2, "weight_gradients": 1}


def test_matrices_that_do_not_fit_are_refused(device):
    down, up = torch.ones(4, 8, device=device), torch.ones(8, 5, device=device)
    with pytest.raises(RuntimeError, match=r"must be \[rank, 8\] and \[outputs, rank\]"):
        torch.ops.torchlass.join_adapters([down], [up], [1.0], torch.bfloat16)
    with pytest.raises(RuntimeError, match="do not fit a gradient"):
        torch.ops.torchlass.split_adapters([down, None], [5], [1.0], torch.float32)
