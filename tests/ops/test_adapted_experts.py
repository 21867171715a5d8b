"""Experts with low-rank adapters, against a loop over the weights that have them added."""

from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from ops.test_moe import MENU, formula, problem, results
from torch.utils.flop_counter import FlopCounterMode

from support.checking import as_float64, assert_exact, embed, integers, preferring
from support.converting import Gemms
from torchlass._ops.experts.composed import Adapters, Experts, LowRank
from torchlass._ops.experts.gate import Gate
from torchlass._ops.experts.layer import gated_layer
from torchlass._runtime.native import binding

SILU = Gate("silu")


def adapted_problem(device, adapted=(True, True), trains_weights=False, ranks=(16, 8), **sizes):
    """The leaves are moe's, and then each adapter's up and down."""
    indices, leaves = problem(device, **sizes)
    for leaf in leaves[2:]:
        leaf.requires_grad_(trains_weights)
    for weight, rank, is_adapted in zip(leaves[2:4], ranks, adapted, strict=True):
        count, outputs, inputs = weight.shape
        for shape in [(count, outputs, rank), (count, rank, inputs)] * is_adapted:
            factor = torch.randn(shape, device=device) * shape[2] ** -0.5
            leaves.append(factor.to(weight.dtype).requires_grad_())
    return indices, leaves


def parts(tensors, adapted):
    count = len(tensors) - 2 * sum(adapted)
    factors = iter(tensors[count:])
    adapters = [LowRank(next(factors), next(factors)) if each else None for each in adapted]
    return Experts(*[*tensors[:count], None, None][:4]), Adapters(*adapters)


def ours(x, indices, weights, *tensors, adapted=(True, True), gate=SILU, is_transposed=False):
    experts, adapters = parts(tensors, adapted)
    if is_transposed:
        experts = Experts(*(weight.mT.contiguous() for weight in experts[:2]), *experts[2:])
    return gated_layer(x, indices, weights, experts, gate, is_transposed, adapters=adapters)


def on_sums(x, indices, weights, *tensors, adapted=(True, True), gate=SILU, **_):
    experts, adapters = parts(tensors, adapted)
    sums = [w + a.up @ a.down if a else w for w, a in zip(experts, adapters, strict=False)]
    return formula(x, indices, weights, *sums, *experts[2:], between=gate.in_torch)


def check(indices, leaves, **options):
    grad = torch.randn_like(leaves[0])
    found, eager = (results(f, indices, leaves, grad, **options) for f in (ours, on_sums))
    exact = results(on_sums, indices, as_float64(*leaves), grad, **options)
    for number, (mine, theirs, truth) in enumerate(zip(found, eager, exact, strict=True)):
        assert mine.dtype == theirs.dtype and mine.shape == truth.shape
        assert (mine - truth).norm() <= 1.5 * (theirs - truth).norm(), number
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("adapted", [(True, True), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize(
    ("width", "hidden", "biased"),
    [(40, 24, False), (136, 35, False), (20, 16, False), (40, 24, True)],
)
def test_the_output_and_every_gradient(width, hidden, biased, adapted, dtype, device):
    sizes = dict(tokens=700, width=width, hidden=hidden)
    indices, leaves = adapted_problem(device, adapted, True, biased=biased, dtype=dtype, **sizes)
    with Gemms() as gemms:
        found = check(indices, leaves, adapted=adapted)
    assert set(gemms.grouped) == {"grouped_mm" if width % 8 else "experts"}
    assert all(not gradient[1].any() for gradient in found[3:])
    assert not found[2][(indices < 0) | (indices >= 6)].any()


@pytest.mark.parametrize("ranks", [(3, 5), (72, 136)], ids=str)
def test_ranks_that_are_unaligned_or_take_several_steps(ranks, device):
    check(*adapted_problem(device, ranks=ranks, tokens=300))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("gate", [Gate("gelu"), Gate("quick_gelu", None, 1.0, True)], ids=str)
def test_other_gates_and_layouts(gate, is_transposed, device):
    indices, leaves = adapted_problem(device, trains_weights=True, tokens=300, biased=True)
    check(indices, leaves, gate=gate, is_transposed=is_transposed)


@pytest.mark.parametrize("tokens", [1, 300])
def test_inference_keeps_the_adapters(tokens, device):
    indices, leaves = adapted_problem(device, tokens=tokens)
    trained = ours(leaves[0], indices.clamp_(0, 5), *leaves[1:])
    with torch.no_grad():
        assert torch.equal(ours(leaves[0], indices, *leaves[1:]), trained)


@pytest.mark.gpu
@pytest.mark.parametrize("config", MENU, ids=str)
def test_every_kernel_takes_the_second_segment(config, hopper):
    for cluster in [(1, 1), (2, 1), (1, 2)]:
        with preferring(replace(config, cluster=cluster).__eq__):
            check(*adapted_problem("cuda", tokens=3000, width=264, hidden=200))


@pytest.mark.parametrize("k_major", [True, False])
@pytest.mark.parametrize("n", [264, 203])
def test_a_groups_segments_add_up_exactly(n, k_major, device):
    sizes, depths = [130, 0, 1, 200], (136, 12)
    ends = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
    a = [embed(integers(sum(sizes), k, device=device)) for k in depths]
    b = [integers(4, n, k, device=device) for k in depths]
    b = b if k_major else [each.mT.contiguous().mT for each in b]
    output, operands = a[0].new_empty(sum(sizes), n), [a[0], b[0], a[1], b[1]]
    binding.grouped_gemm("grouped", operands, ends, None, [output], [], [], [], "", "")
    groups = zip(torch.cat(a, 1).double().split(sizes), torch.cat(b, 2).double(), strict=True)
    assert_exact(output, torch.cat([rows @ weight.T for rows, weight in groups]))


# Forward has four GEMMs, and backward reaches the gate with two.
@pytest.mark.parametrize(
    ("trained", "backward"), [(0, 2), (1, 0), (2, 1), (3, 1), (4, 1), (5, 2), (6, 1), (7, 1)]
)
def test_a_frozen_tensor_costs_no_gemm(trained, backward, device):
    indices, leaves = adapted_problem(device, tokens=700)
    for number, leaf in enumerate(leaves):
        leaf.requires_grad_(number == trained)
    with mock.patch.object(binding, "grouped_gemm", wraps=binding.grouped_gemm) as launch:
        check(indices, leaves)
    assert launch.call_count == 6 + backward


def test_no_tokens_and_no_choices(device):
    for sizes in [{"tokens": 0}, {"top_k": 0}]:
        check(*adapted_problem(device, **sizes))


def test_checkpointed_and_compiled(device):
    indices, leaves = adapted_problem(device)
    grad = torch.randn_like(leaves[0])
    expected = results(ours, indices, leaves, grad)
    for function in (
        partial(torch.utils.checkpoint.checkpoint, ours, use_reentrant=False),
        torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"),
    ):
        assert all(map(torch.equal, results(function, indices, leaves, grad), expected))


def test_its_flops_are_those_of_the_low_rank_products(device):
    indices, leaves = adapted_problem(device)
    with FlopCounterMode(display=False) as counter:
        results(ours, indices, leaves, leaves[0].detach())
    weights, factors = (sum(t[0].numel() for t in part) for part in (leaves[2:4], leaves[4:]))
    assert counter.get_total_flops() == 2 * indices.numel() * (2 * weights + 3 * factors)


def test_second_derivatives(device):
    indices, leaves = adapted_problem(device, trains_weights=True, tokens=100)
    found = []
    for function, tensors in [(ours, leaves), (on_sums, as_float64(*leaves))]:
        output = function(tensors[0], indices, *tensors[1:])
        (slope,) = torch.autograd.grad(output.sum(), tensors[0], create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), tensors))
    for mine, truth in zip(*found, strict=True):
        assert (mine - truth).norm() <= 0.03 * truth.norm()


@pytest.mark.gpu
def test_a_graph_replays_with_other_routings_and_the_same_bits():
    indices, leaves = adapted_problem("cuda", tokens=1500, experts=16, width=264, hidden=136)
    grad, stream, graph = torch.randn_like(leaves[0]), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results(ours, indices, leaves, grad)
        with torch.cuda.graph(graph, stream=stream):
            found = results(ours, indices, leaves, grad)
        for number in range(20):
            indices.random_(1 + number)
            graph.replay()
            assert all(map(torch.equal, found, results(ours, indices, leaves, grad)))
