"""moe, against a loop over the experts in float64."""

import unittest.mock
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.accumulating import Additions
from support.checking import as_float64, base_config, gradients, preferring
from torchlass._ops.experts import fused
from torchlass._ops.experts.composed import Experts
from torchlass._ops.experts.gate import Gate
from torchlass._ops.experts.layer import gated_layer
from torchlass._runtime.activations import ACTIVATIONS
from torchlass._runtime.native import binding
from torchlass._spec.families import FAMILIES


def formula(x, indices, weights, first, last, *biases, activation="silu", between=None):
    total, (first_bias, last_bias) = torch.zeros_like(x) + 0 * weights.sum(), biases or (None, None)
    for expert in range(first.size(0)):
        tokens, choices = torch.where(indices == expert)
        pre = F.linear(x[tokens], first[expert], None if first_bias is None else first_bias[expert])
        gate, up = pre.tensor_split(2, 1)
        rows = F.linear(
            between(pre) if between else ACTIVATIONS[activation](gate) * up,
            last[expert],
            None if last_bias is None else last_bias[expert],
        )
        total = total.index_add(0, tokens, (rows * weights[tokens, choices, None]).to(x.dtype))
    return total


def problem(
    device, tokens=37, experts=6, top_k=3, width=40, hidden=24, biased=False, dtype=torch.bfloat16
):
    """Expert 1 gets no token, and some choices name no expert."""
    indices = torch.randint(-1, experts + 2, (tokens, top_k), device=device)
    indices[indices == 1] = 0
    shapes = [
        (tokens, width),
        (tokens, top_k),
        (experts, 2 * hidden, width),
        (experts, width, hidden),
    ]
    shapes += [(experts, 2 * hidden), (experts, width)] * biased
    scales = [1, 1, width**-0.5, max(hidden, 1) ** -0.5, 1, 1]
    leaves = [
        (torch.randn(shape, device=device) * scale).to(dtype).requires_grad_()
        for shape, scale in zip(shapes, scales, strict=False)
    ]
    return indices, leaves


def results(function, indices, leaves, grad, **options):
    if grad.is_cuda:
        torch.full((2**24,), torch.nan, device="cuda")  # The allocator hands this out again.
    output = function(leaves[0], indices, *leaves[1:], **options)
    return [output.detach(), *gradients(output, [t for t in leaves if t.requires_grad], grad)]


def check(indices, leaves, function=torchlass.moe, formula=formula, **options):
    grad = torch.randn_like(leaves[0])
    found, eager = (results(f, indices, leaves, grad, **options) for f in (function, formula))
    exact = results(formula, indices, as_float64(*leaves), grad, **options)
    for number, (ours, theirs, truth) in enumerate(zip(found, eager, exact, strict=True)):
        assert ours.dtype == theirs.dtype and ours.shape == truth.shape
        # Eager may by luck be exact in a few values, and one token's gradients come from so few.
        slack = 2**-7 * truth.norm() * (truth.numel() < 100 or len(indices) == 1)
        assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm() + slack, number
    return found


@pytest.fixture(params=["gathered", "copied"])
def routed_rows(request, monkeypatch):
    for limit in ("WIDEST_GATHERING", "FEW_ROWS"):
        monkeypatch.setattr(fused, limit, 2**20 * (request.param == "gathered"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("width", "hidden"), [(40, 24), (136, 35), (20, 16)])
def test_the_output_and_every_gradient(width, hidden, biased, dtype, device, routed_rows):
    for tokens in (1, 90 if device == "cpu" else 700):
        indices, leaves = problem(
            device, tokens, width=width, hidden=hidden, biased=biased, dtype=dtype
        )
        found = check(indices, leaves)
        assert all(not gradient[1].any() for gradient in found[3:])
        assert not found[2][(indices < 0) | (indices >= 6)].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_with_float32_routing_weights(activation, device):
    indices, (x, weights, *experts) = problem(device, 200)
    check(
        indices.int(),
        [x, weights.detach().float().T.contiguous().T.requires_grad_(), *experts],
        activation=activation,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "hidden"),
    [(1, 3, 9, 40, 24), (3, 24, 3, 1096, 8), (2, 16, 4, 72, 1288)],
)
def test_few_tokens_need_no_sort(tokens, experts, top_k, width, hidden, biased, dtype, device):
    indices, leaves = problem(device, tokens, experts, top_k, width, hidden, biased, dtype)
    x, weights, first, *others = (leaf.detach() for leaf in leaves)
    indices[0, 0] = experts - 1
    weights = weights.float().masked_fill((indices < 0) | (indices >= experts), torch.nan)
    padded = F.pad(first, (0, 8), value=torch.nan)[..., :width]
    with unittest.mock.patch.object(binding, "sort_choices", None), torchlass.record() as calls:
        found = torchlass.moe(x, indices.int(), weights.T.contiguous().T, padded, *others)
    assert len(calls) == 2 * (device == "cuda")
    tensors = x, weights.nan_to_num(), first, *others
    eager, exact = (formula(t[0], indices, *t[1:]) for t in (tensors, as_float64(*tensors)))
    assert (found - exact).norm() <= 1.5 * (eager - exact).norm()


def layer_with(gate, is_transposed=False):
    def run(x, indices, weights, first, last, first_bias=None, last_bias=None):
        experts = Experts(first, last, first_bias, last_bias)
        return gated_layer(x, indices, weights, experts, gate, is_transposed)

    return run


def stored_transposed(leaves):
    return [x.detach().mT.contiguous().requires_grad_() if x.dim() == 3 else x for x in leaves]


@pytest.mark.parametrize("hidden", [24, 35, 1288])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gates_pass(hidden, interleaved, dtype, device):
    """Many values lie beyond the limit. None is on it, where torch's releases disagree."""
    gate = Gate("quick_gelu", 1.5625, 1.0, interleaved)
    pre = (torch.randn(9, 2 * hidden, device=device) * 16).round().div(8).to(dtype)
    grad, weights = torch.randn(9, hidden, device=device).to(dtype), torch.randn(9, device=device)
    wide, factors = as_float64(pre.clone().requires_grad_(), weights.clone().requires_grad_())
    gates, ups = (wide[:, ::2], wide[:, 1::2]) if interleaved else wide.chunk(2, 1)
    gates = gates.clamp(max=1.5625)
    exact = gates * (1.702 * gates).sigmoid() * (ups.clamp(-1.5625, 1.5625) + 1)
    weighted = exact * factors[:, None]
    expected = exact, weighted, *torch.autograd.grad(weighted, (wide, factors), grad.double())

    output, again = torch.full_like(grad, torch.nan), grad.clone()
    gate.run(pre, output)
    for ours, truth in zip((output, again, *gate.run(pre, again, weights)), expected, strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=torch.finfo(dtype).eps, atol=1e-4)
    gate.run(pre.index_fill(0, torch.tensor(3, device=device), torch.nan), output)
    assert output[3].isnan().all() and output.isnan().sum() == hidden


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("gate", "is_transposed"),
    [
        (Gate("quick_gelu", 3.0, 1.0, True), True),
        (Gate("silu", 3.0), False),
        (Gate("gelu"), True),
    ],
)
def test_other_gates_and_transposed_weights(gate, is_transposed, biased, device):
    def expected(x, indices, weights, first, last, *biases):
        first, last = (first.mT, last.mT) if is_transposed else (first, last)
        return formula(x, indices, weights, first, last, *biases, between=gate.in_torch)

    indices, leaves = problem(device, 300, biased=biased)
    leaves = stored_transposed(leaves) if is_transposed else leaves
    check(indices, leaves, layer_with(gate, is_transposed), expected)


@pytest.mark.parametrize("tokens", [1, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_addends_join_the_sum(tokens, dtype, device):
    indices, leaves = problem(device, tokens)
    x, weights, *experts = leaves
    shared = torch.randn(40, tokens, device=device).bfloat16().T.requires_grad_()
    residual = torch.randn(1, tokens, 40, device=device).to(dtype).requires_grad_()
    arguments = x, indices, weights, Experts(*experts, None, None), Gate("silu")
    for recorded in (False, True):
        with torch.set_grad_enabled(recorded):
            alone, found = (gated_layer(*arguments, addends=x) for x in ([], [shared, residual]))
        exact = alone.double() + shared + residual
        assert (found.dtype, found.shape) == (dtype, residual.shape) and not found._is_view()
        assert ((found - exact).abs() <= 2**-8 * (exact.abs() + alone.abs()) + 1e-5).all()
    grad = torch.randn_like(x)
    *ours, of_shared, of_residual = gradients(found, [*leaves, shared, residual], grad[None])
    assert all(map(torch.equal, ours, gradients(alone, leaves, grad)))
    assert torch.equal(of_shared, grad) and torch.equal(of_residual[0], grad.to(dtype))


def check_accumulation(indices, leaves, function=torchlass.moe):
    """Returns the shapes of the gradients that autograd had to add."""
    grad = torch.randn_like(leaves[0])
    _, *expected = results(function, indices, leaves, grad)
    for leaf in leaves:
        leaf.grad = torch.randn_like(leaf)
    before = [(leaf.grad, leaf.grad.double()) for leaf in leaves]
    with Additions() as additions:
        function(leaves[0], indices, *leaves[1:]).backward(grad)
    for leaf, (total, start), step in zip(leaves, before, expected, strict=True):
        error = (leaf.grad - (start + step)).abs()
        assert leaf.grad is total and (error <= 2**-7 * (start.abs() + step.abs()) + 1e-3).all()
    return additions.shapes


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("hidden", [24, 35])
def test_a_weights_gradient_is_added_by_its_gemm(hidden, is_transposed, device):
    indices, leaves = problem(device, 200, hidden=hidden, biased=is_transposed)
    leaves = stored_transposed(leaves) if is_transposed else leaves
    added = check_accumulation(indices, leaves, layer_with(Gate("silu"), is_transposed))
    assert added == {tuple(leaf.shape) for leaf in leaves if leaf.dim() < 3}


def test_a_hook_or_another_layout_leaves_the_addition_to_autograd(device):
    (indices, leaves), seen = problem(device, 200), []
    leaves[2].register_hook(seen.append)
    leaves[3] = leaves[3].detach().mT.contiguous().mT.requires_grad_()
    assert check_accumulation(indices, leaves) == {tuple(leaf.shape) for leaf in leaves}
    assert len(seen) == 2 and torch.equal(*seen)


MENU = dict.fromkeys(
    base_config(t) for family in FAMILIES.values() if family.ragged for t in family.tilings
)


@pytest.mark.gpu
@pytest.mark.parametrize("config", MENU, ids=str)
def test_every_kernel_on_many_waves(config, hopper, routed_rows):
    for cluster, hidden in [((1, 1), 328), ((2, 1), 328), ((1, 2), 203)]:
        with preferring(replace(config, cluster=cluster).__eq__):
            indices, leaves = problem("cuda", 3000, 20, 4, 264, hidden, biased=hidden == 203)
            check(indices, leaves)
            if cluster == (2, 1):
                check_accumulation(indices, leaves)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (5, 300), (1031, 7), (20000, 130)])
def test_the_sort_is_stable(tokens, experts, device):
    indices = torch.randint(-1, experts + 1, (tokens, 3), device=device)
    ends, slots, order, sources = binding.sort_choices(indices, experts)
    keys = torch.where(indices < 0, experts, indices).flatten()
    assert torch.equal(order, keys.argsort(stable=True)) and torch.equal(sources, order // 3)
    assert torch.equal(ends.long(), keys.bincount(minlength=experts).cumsum(0)[:experts])
    assert torch.equal(slots.flatten().long(), torch.where(keys < experts, order.argsort(), -1))


def test_backward_keeps_no_gathered_rows_and_no_outputs(device):
    (indices, leaves), kept = problem(device, 200), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        torchlass.moe(leaves[0], indices, *leaves[1:])
    others = [
        t.shape for t in kept if t.numel() and not any(t is given for given in (indices, *leaves))
    ]
    assert others == [(binding.window_rows() + 600, 48)]


@pytest.mark.parametrize("trained", range(4))
def test_a_frozen_tensor_costs_no_gemm(trained, device):
    indices, leaves = problem(device, 200)
    for number, leaf in enumerate(leaves):
        leaf.requires_grad_(number == trained)
    with torchlass.record() as calls:
        check(indices, leaves)
    assert len(calls) == (3 + (trained != 1)) * (device == "cuda")


def test_no_tokens_no_choices_and_no_hidden_layer(device):
    for sizes in [{"tokens": 0}, {"top_k": 0}, {"hidden": 0}]:
        check(*problem(device, **sizes))


def test_autocast(device):
    indices, leaves = problem(device, 200, dtype=torch.float32)
    found = results(
        torch.autocast(device, torch.bfloat16)(torchlass.moe), indices, leaves, leaves[0].detach()
    )
    assert found[0].dtype == torch.bfloat16 and found[-1].dtype == torch.float32
    for ours, truth in zip(
        found, results(formula, indices, leaves, leaves[0].detach()), strict=True
    ):
        assert (ours - truth).norm() <= 0.02 * truth.norm()


def test_checkpointed_and_compiled(device):
    indices, leaves = problem(device, 100, biased=True)
    grad = torch.randn_like(leaves[0])
    expected = results(torchlass.moe, indices, leaves, grad)
    backend = "aot_eager" if device == "cpu" else "inductor"
    for function in (
        lambda *arguments: torch.utils.checkpoint.checkpoint(
            torchlass.moe, *arguments, use_reentrant=False
        ),
        torch.compile(torchlass.moe, fullgraph=True, dynamic=True, backend=backend),
    ):
        assert all(map(torch.equal, results(function, indices, leaves, grad), expected))


def test_second_derivatives(device):
    indices, leaves = problem(device, 100)
    found = []
    for function, tensors in [(torchlass.moe, leaves), (formula, as_float64(*leaves))]:
        (slope,) = torch.autograd.grad(
            function(tensors[0], indices, *tensors[1:]).sum(), tensors[0], create_graph=True
        )
        found.append(torch.autograd.grad(slope.square().sum(), tensors))
    for ours, truth in zip(*found, strict=True):
        assert (ours - truth).norm() <= 0.03 * truth.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 1500])
def test_a_graph_replays_with_other_routings_and_the_same_bits(tokens):
    indices, leaves = problem("cuda", tokens, 16, 4, 264, 136)
    grad, stream, graph = torch.randn_like(leaves[0]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results(torchlass.moe, indices, leaves, grad)
        with torch.cuda.graph(graph, stream=stream):
            found = results(torchlass.moe, indices, leaves, grad)
        for number in range(100):
            indices.random_(1 + number % 18)
            graph.replay()
            assert all(map(torch.equal, found, results(torchlass.moe, indices, leaves, grad)))


def test_on_the_cpu_it_gives_torchs_result():
    indices, leaves = problem("cpu", biased=True, dtype=torch.float64)
    grad = torch.randn_like(leaves[0])
    torch.testing.assert_close(
        *(results(f, indices, leaves, grad) for f in (torchlass.moe, formula))
    )


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda t: t[None], "must be matrices"),
        (1, lambda t: t.float(), "must be int64 or int32"),
        (2, lambda t: t[:, :2], r"expert_weights must have shape \[37, 3\]"),
        (3, lambda t: t.mT, r"gate_up_weight must have shape \[6, 48, 40\]"),
        (4, lambda t: t.half(), "but down_weight is torch.float16"),
    ],
)
def test_bad_input_is_named(place, change, message):
    indices, (x, *others) = problem("cpu")
    arguments = [x, indices, *others]
    arguments[place] = change(arguments[place])
    with pytest.raises(RuntimeError, match=message):
        torchlass.moe(*arguments)
