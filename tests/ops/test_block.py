"""norm, rope and linears, against float64."""

import itertools
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torchlass
from support.branches import Ending, few_rows, rotating, run_branch
from support.checking import (
    as_float64,
    assert_exact,
    assert_rounded_once,
    embed,
    gradients,
    integers,
)
from support.converting import Gemms, kernels_on
from support.passes import Operators
from torchlass._ops.block.norm import Norm
from torchlass._ops.block.rope import Rotation
from torchlass._runtime.native import binding
from torchlass._weights.format import Layer

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32


@pytest.fixture
def new(device):
    def make(*shape, dtype=BRAIN, grad=True):
        if device == "cpu" and dtype == FLOAT and len(shape) > 1 and grad:
            dtype = BRAIN  # Only 16-bit inputs are sent to the host reference.
        return torch.randn(shape, device=device).to(dtype).requires_grad_(grad)

    return make


def check(function, formula, tensors, passes, compare=assert_rounded_once):
    """Both return a list of outputs."""
    with Gemms() as ran:
        outputs = function(*tensors)
    assert ran.passes + ran.counts == passes
    wide = as_float64(*tensors)
    exact = formula(*wide)
    grads = [torch.randn_like(output) for output in outputs]
    found = torch.autograd.grad(outputs, [t for t in tensors if t.requires_grad], grads)
    truth = torch.autograd.grad(
        exact, [t for t in wide if t.requires_grad], [g.double() for g in grads]
    )
    for actual, expected in zip([*outputs, *found], [*exact, *truth], strict=True):
        compare(actual.detach(), expected.detach())
    return outputs


def rms(x, weight=1, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotated(x, cos, sin, interleaved=False):
    part, rest = x.split([cos.size(-1), x.size(-1) - cos.size(-1)], -1)
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.stack((-b, a), -1).flatten(-2) if interleaved else torch.cat((-b, a), -1)
    return torch.cat((part * cos.unsqueeze(-3) + turned * sin.unsqueeze(-3), rest), -1)


@pytest.mark.parametrize("dtype", [HALF, BRAIN, FLOAT])
@pytest.mark.parametrize("width", [8, 520, 1152, 8192])
def test_norms(width, dtype, new, device):
    for rows in [(1,), (3, 5 if device == "cpu" else 1001)]:
        x, weight, bias = new(*rows, width, dtype=dtype), *(new(width, dtype=dtype) for _ in "wb")
        check(
            lambda x, w, b: [torchlass.norm(x, w, b, kind="layer", eps=1e-3)],
            lambda x, w, b: [F.layer_norm(x, [width], w, b, 1e-3)],
            [(x.detach() + 30).requires_grad_(), weight, bias],
            {"normalize": 1},
        )
        check(
            lambda x, w, r: [torchlass.norm(x, w, weight_offset=1, residual=r)],
            lambda x, w, r: [rms(x, 1 + w) + r],
            [x, weight, new(*rows, width, dtype=dtype)],
            {"normalize": 1},
        )


@pytest.mark.parametrize("width", [24, 64, 96, 136, 512])
def test_narrow_rows_share_a_warp(width, new, device):
    """On a GPU each team has several rows, and the last warp has teams to spare."""
    check(
        lambda x, w, b: [torchlass.norm(x, w, b, kind="layer", eps=1e-3)],
        lambda x, w, b: [F.layer_norm(x, [width], w, b, 1e-3)],
        [new(7 if device == "cpu" else 40_003, width), new(width), new(width)],
        {"normalize": 1},
    )


@pytest.mark.parametrize("wide", ["input", "weight", "residual", "output"])
def test_a_norm_takes_mixed_dtypes(wide, new):
    def kind(name):
        return FLOAT if name == wide else BRAIN

    x, weight = new(9, 72, dtype=kind("input")), new(72, dtype=kind("weight"))
    residual = new(9, 72, dtype=kind("residual"), grad=False)
    (y,) = check(
        lambda x, w, r: [torchlass.norm(x, w, residual=r, out_dtype=kind("output"))],
        lambda x, w, r: [rms(x, w) + r],
        [x, weight, residual],
        {"normalize": 1},
    )
    assert y.dtype == kind("output")


@pytest.mark.parametrize("frozen", [(), (0,), (1,)])
def test_a_forked_norm_adds_the_streams_gradient(frozen, new):
    tensors = [new(50, 264, grad=0 not in frozen), new(264, grad=1 not in frozen)]

    def fork(x, w):
        return [y for y in Norm(w, None, 1e-6, 0.0, False, BRAIN).fork(x) if y.requires_grad]

    check(
        fork, lambda x, w: [y for y in (rms(x, w), x) if y.requires_grad], tensors, {"normalize": 1}
    )


@pytest.mark.parametrize("centers", [False, True])
@pytest.mark.parametrize("dtype", [BRAIN, FLOAT])
def test_a_norms_backward_gives_its_result_again(dtype, centers, new):
    x, weight, bias = (new(*shape, dtype=dtype, grad=False) for shape in [(301, 520), *[[520]] * 2])
    norm, grad = Norm(weight, bias if centers else None, 1e-6, 1.0, centers, BRAIN), new(301, 520)
    result, statistics = binding.normalize(x, *norm[:2], None, *norm[2:], True)
    for of_input in (dtype, None):
        with torch.no_grad():
            again = norm.gradients(grad, x, statistics, None, [of_input, dtype, None, BRAIN])[3]
        # The host's forward has the statistics in float64.
        torch.testing.assert_close(again, result, atol=1e-6 * x.is_cpu, rtol=2**-7 * x.is_cpu)


def test_a_norm_reads_any_layout_and_writes_to_no_input(new):
    weight = embed(new(1, 40, grad=False), offset=3)[0].requires_grad_()
    for options in [{}, {"offset": 1}, {"pad": 3}, {"transposed": True}]:
        x = embed(new(2, 7, 40, grad=False), **options).requires_grad_()
        before = x.detach().clone()
        y = torchlass.norm(x, weight)
        exact = as_float64(x, weight)
        assert_rounded_once(y.detach(), rms(*exact).detach())
        # A sum's gradient has no strides.
        for pair in zip(
            torch.autograd.grad(y.sum(), (x, weight)),
            torch.autograd.grad(rms(*exact).sum(), exact),
            strict=True,
        ):
            assert_rounded_once(*pair)
        assert torch.equal(x, before)


def test_a_norm_survives_large_values_and_keeps_a_nan_to_its_row(new):
    x = new(4, 64, dtype=HALF, grad=False) * 5000
    x[1, 3], x[2] = torch.nan, 0
    y = torchlass.norm(x)
    assert y[1].isnan().all()
    assert_rounded_once(y[[0, 2, 3]], rms(x.double())[[0, 2, 3]])


def test_widths_that_have_no_kernel_and_empty_inputs(new):
    for shape, passes in [((3, 12), {}), ((2, 8200), {}), ((0, 16), {"normalize": 1})]:
        check(
            lambda x, w: [torchlass.norm(x, w)],
            lambda x, w: [rms(x, w)],
            [new(*shape), new(shape[1])],
            passes,
        )


@pytest.mark.parametrize("dtype", [HALF, BRAIN, FLOAT])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "angles"), [(16, 16), (64, 64), (96, 48), (128, 128), (256, 64)])
def test_rope(width, angles, interleaved, dtype, new, device):
    positions = 3 if device == "cpu" else 601
    for (query_heads, key_heads), batches in [((7, 1), 2), ((8, 4), 1)]:
        q = (
            new(2, positions, query_heads, width, dtype=dtype)
            .detach()
            .transpose(1, 2)
            .requires_grad_()
        )
        k = new(2, key_heads, positions, width, dtype=dtype)
        cos, sin = (
            new(batches, positions, angles, dtype=FLOAT if batches == 1 else dtype, grad=False)
            for _ in "cs"
        )
        rope = partial(torchlass.rope, interleaved=interleaved)
        turn = partial(rotated, cos=cos.double(), sin=sin.double(), interleaved=interleaved)
        outputs = check(
            rope, lambda q, k, *_, turn=turn: [turn(q), turn(k)], [q, k, cos, sin], {"rotate": 1}
        )
        assert all(output.transpose(1, 2).is_contiguous() for output in outputs)
        check(
            lambda q, k, a, b, *angles, rope=rope: rope(
                q, k, *angles, query_weight=a, key_weight=b, weight_offset=1
            ),
            lambda q, k, a, b, *_, turn=turn: [turn(rms(q, 1 + a)), turn(rms(k, 1 + b))],
            [q, k, new(width, dtype=dtype), new(width, dtype=FLOAT), cos, sin],
            {"rotate": 1},
        )


@pytest.mark.parametrize("dtype", [BRAIN, FLOAT])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("width", "angles"), [(512, 512), (264, 48)])
def test_rope_of_heads_that_are_wider_than_a_warp(width, angles, interleaved, dtype, new):
    q = new(2, 3, 9, width, dtype=dtype).detach().transpose(1, 2).requires_grad_()
    k, angles = new(2, 1, 3, width, dtype=dtype), [new(2, 3, angles, grad=False) for _ in "cs"]
    rope = partial(torchlass.rope, interleaved=interleaved)
    turn = partial(rotated, interleaved=interleaved)
    check(rope, lambda q, k, *a: [turn(q, *a), turn(k, *a)], [q, k, *angles], {"rotate": 1})
    check(
        lambda q, k, weight, *a: rope(q, k, *a, query_weight=weight),
        lambda q, k, weight, *a: [turn(rms(q, weight), *a), turn(k, *a)],
        [q, k, new(width), *angles],
        {},
    )


def test_rope_with_learned_angles_or_odd_sizes_runs_in_torch(new):
    for width, learned in [(32, True), (12, False)]:
        q, k, cos, sin = (
            new(1, 2, 3, width),
            new(1, 1, 3, width),
            *(new(3, width, grad=learned) for _ in "cs"),
        )
        check(
            torchlass.rope, lambda q, k, *a: [rotated(q, *a), rotated(k, *a)], [q, k, cos, sin], {}
        )


@pytest.mark.parametrize("transposed", [(), range(5), (0,), (1, 4)], ids=str)
@pytest.mark.parametrize("widths", [(264, 72, 72), (13, 40), (8,) * 5])
def test_linears(widths, transposed, device):
    make = partial(integers, device=device, grad=True)
    x = make(3, 7 if device == "cpu" else 333, 136)
    weights = [
        make(136, n).detach().T.requires_grad_() if i in transposed else make(n, 136)
        for i, n in enumerate(widths)
    ]
    count = len(widths)
    check(
        lambda x, *rest: torchlass.linears(x, rest[:count], [None, *rest[count:]]),
        lambda x, *rest: [
            F.linear(x, w, b) for w, b in zip(rest, [None, *rest[count:]], strict=False)
        ],
        [x, *weights, *(make(n) for n in widths[1:])],
        {"linears": -(-count // 3)},
        partial(torch.testing.assert_close, check_dtype=False, rtol=2**-7, atol=0.3),
    )


@pytest.mark.parametrize("dtype", [BRAIN, FLOAT])
@pytest.mark.parametrize("obstacle", [None, "bias", "frozen", "transposed", "small"])
def test_weights_of_a_middling_size_get_their_gradients_from_one_launch(obstacle, dtype, device):
    depth = 8 if obstacle == "small" else 512
    x, make = integers(2, 3, depth, device=device), partial(integers, dtype=dtype, device=device)
    weights = [make(n, depth, grad=True) for n in (640, 200, 200)]
    if obstacle == "transposed":
        weights[1] = make(depth, 200).T.requires_grad_()
    weights[1].requires_grad_(obstacle != "frozen")
    bias = make(200, grad=True) if obstacle == "bias" else None
    with torch.autocast(device, BRAIN):
        outputs = torchlass.linears(x, weights, [None, None, bias])
    grads = [integers(*y.shape, device=device) for y in outputs]
    assert outputs[1].requires_grad == (obstacle != "frozen")
    used = [(y, grad) for y, grad in zip(outputs, grads, strict=True) if y.requires_grad]
    with FlopCounterMode(display=False) as counter, Gemms() as gemms:
        torch.autograd.backward(*zip(*used, strict=True))
    assert gemms.counts["weight_gradients"] == (obstacle is None)
    trained = [(w, grad) for w, grad in zip(weights, grads, strict=True) if w.requires_grad]
    assert counter.get_total_flops() == 2 * 6 * sum(w.numel() for w, _ in trained)
    for weight, grad in trained:
        assert_exact(weight.grad, grad.flatten(0, 1).double().T @ x.flatten(0, 1).double())


@pytest.mark.parametrize("obstacle", [None, "no bias", "frozen", "transposed", "unused"])
def test_biased_layers_on_a_few_rows_get_their_gradients_from_one_gemm(obstacle, device):
    x, widths = integers(2, 3, 16, device=device), (24, 5, 8)
    weights = [integers(n, 16, device=device, grad=True) for n in widths]
    biases = [integers(n, device=device, grad=True) for n in widths]
    if obstacle == "transposed":
        weights[1] = integers(16, 5, device=device).T.requires_grad_()
    weights[1].requires_grad_(obstacle != "frozen")
    biases[1] = None if obstacle == "no bias" else biases[1]
    outputs = torchlass.linears(x, weights, biases)[: 2 if obstacle == "unused" else 3]
    grads = [integers(*y.shape, device=device) for y in outputs]
    with Operators() as ran:
        torch.autograd.backward(outputs, grads)
    assert ran.counts["cat"] == (obstacle is None) == (ran.counts["gemm_with_sums"] == 1)
    for weight, bias, grad in zip(weights, biases, grads, strict=False):
        rows = grad.flatten(0, 1).double()
        if weight.requires_grad:
            assert_exact(weight.grad, rows.T @ x.flatten(0, 1).double())
        if bias is not None:
            assert_exact(bias.grad, rows.sum(0))


def test_an_unused_output_gives_its_weight_no_gradient(device):
    x, *weights = (integers(n, 16, device=device, grad=True) for n in (5, 8, 24))
    used, _ = torchlass.linears(x, weights)
    with Gemms() as gemms:
        used.sum().backward()
    assert weights[1].grad is None and gemms.counts == {"plain": 2}
    assert_exact(x.grad, weights[0].double().sum(0).expand(5, 16))


def test_weights_are_cast_once_in_an_autocast_region_and_anew_in_the_next(device):
    weights = [torch.randn(n, 40, device=device, requires_grad=True) for n in (8, 3, 500)]
    given = [*weights, None, weights[0].detach().bfloat16(), weights[0].T, weights[2].detach()[1:]]

    def copies():
        found = binding.weight_copies(given, BRAIN)
        assert found[3] is None and found[4] is None
        for copy, weight in zip(found, given, strict=True):
            assert copy is None or (torch.equal(copy, weight.to(BRAIN)) and not copy.requires_grad)
        return found

    for on_the_cpu in (BRAIN, FLOAT):
        for _ in range(2):
            with torch.autocast("cpu", on_the_cpu, enabled=False), torch.autocast(device, BRAIN):
                first, second = copies(), copies()
            assert first[0] is second[0] or on_the_cpu is FLOAT
            assert first[6] is not second[6]
            weights[0].data += 1
    cached = weakref.ref(first[1].untyped_storage())
    del first, second
    assert cached() is None
    with torch.autocast(device, BRAIN, cache_enabled=False):
        assert copies()[0] is not copies()[0]


@pytest.mark.parametrize("trains", [False, True])
def test_compiled_layers_cast_their_weights_in_one_launch(trains, device):
    make = partial(integers, dtype=FLOAT, device=device)
    x = integers(20, 16, device=device, grad=trains)
    unaligned = make(1 + 8 * 16)[1:].view(8, 16)
    weights = [t.requires_grad_(trains) for t in (make(24, 16), unaligned, make(16, 8).T)]
    biases = [make(24, grad=trains), None, None]

    def layers(x):
        with torch.autocast(device, BRAIN):
            return torchlass.linears(x, weights, biases)

    torch.compiler.reset()
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(layers, fullgraph=True, backend=backend)
    compiled(x)
    weights[0].data += 1
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        outputs = compiled(x)
    assert [event.name for event in profile.events()].count("torchlass::cast_weights") == 1
    found, expected = list(outputs), list(layers(x))
    if trains:
        grads = [integers(*y.shape, device=device) for y in outputs]
        for results in (found, expected):
            results += torch.autograd.grad(results, [x, *weights, biases[0]], grads)
    for ours, eager in zip(found, expected, strict=True):
        assert_exact(ours, eager)


def test_float32_weights_get_unrounded_gradients_under_autocast(device):
    x = integers(700, 16, device=device, grad=True)
    weights = [integers(n, 16, dtype=FLOAT, device=device, grad=True) for n in (8, 24)]
    grad = integers(700, 24, device=device) * 17
    with torch.autocast(device, BRAIN):
        outputs = torchlass.linears(x, weights)
    assert outputs[1].dtype == BRAIN
    assert_exact(gradients(outputs[1], weights[1], grad)[0], grad.double().T @ x.double())


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("cols", [1024, 1027])
def test_a_large_float32_residual(cols, transposed):
    x, weight = (embed(integers(n, 200), transposed=transposed) for n in (4200, cols))
    bias, residual = integers(cols), integers(4200, cols, dtype=FLOAT) / 1024
    exact = x.double() @ weight.double().T + residual
    assert_exact(torchlass.linear(x, weight, bias, residual=residual), exact + bias)
    exact += residual
    assert_exact(
        torchlass.addmm(residual, x, weight.T, beta=2, out_dtype=FLOAT, out=residual), exact
    )


def adapted(x, weight, bias, down, up, scale=0.5):
    return F.linear(x, weight, bias) + scale * x @ down.T @ up.T


def assert_near(actual, exact):
    assert (actual.double() - exact).norm() <= 0.015 * exact.norm()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("has_adapter", list(itertools.product([False, True], repeat=3)), ids=str)
def test_an_mlp_with_adapters_that_adds_its_own_input(has_adapter, gated, new, device):
    shapes = [(136, 72)] * (1 + gated) + [(72, 136)]
    tensors = [new(21 if device == "cpu" else 700, 72)]
    for (n, k), rank in zip(shapes, (8, 4, 16), strict=False):
        tensors += [
            new(n, k) / 9,
            new(n),
            new(rank, k, dtype=FLOAT, grad=False) / 9,
            new(n, rank, dtype=FLOAT, grad=False),
        ]
    flags = has_adapter[-len(shapes) :]
    trained = [True, *(wanted for flag in flags for wanted in (True, True, flag, flag))]
    tensors = [
        t.detach().requires_grad_(wanted) for t, wanted in zip(tensors, trained, strict=True)
    ]

    def layers(tensors):
        return [tensors[4 * i : 4 * i + 2 + 2 * flag] for i, flag in enumerate(flags)]

    def fused(x, *tensors):
        *first, last = (Layer(*parts, scale=0.5) for parts in layers(tensors))
        return run_branch(x, [*first, last], x, activation="silu")

    def formula(x, *tensors):
        *first, last = (
            partial(lambda p, x: (adapted if len(p) > 2 else F.linear)(x, *p), p)
            for p in layers(tensors)
        )
        return [last(F.silu(first[0](x)) * (first[1](x) if gated else 1)) + x]

    family = "adapted_" * any(flags[:-1]) + ("gated" if gated else "activation")
    plain = {"plain": any(flags[:-1]) + 1}
    check(
        fused,
        formula,
        tensors,
        {family: 1, **plain, **({"products": 1} if flags[-1] else {})},
        assert_near,
    )


@pytest.mark.parametrize("rows", [1, 3, 8])
@pytest.mark.parametrize("depth", [8, 200, 2056, 8192])
def test_the_norm_and_what_follows_it_at_decode(depth, rows, new, device):
    # On a GPU, each block then has several units.
    first = 72 if device == "cpu" else 24 * 601
    x, weight = new(rows, 1, depth, grad=False) * 30, new(depth, grad=False)
    matrices = [embed(new(n, depth, grad=False) * depth**-0.5) for n in (first, 24, 18)]
    layers = [Layer(matrices[0], new(first, grad=False)), *map(Layer, matrices[1:])]
    norm, normal = (
        Norm(weight, None, 1e-3, 1.0, False, BRAIN),
        rms(x.double(), 1 + weight.double(), 1e-3),
    )
    exact = [
        normal @ m.double().T + (0 if layer.bias is None else layer.bias)
        for m, layer in zip(matrices, layers, strict=True)
    ]

    def assert_close(found, expected):
        for actual, truth in zip(found, expected, strict=True):
            torch.testing.assert_close(
                actual.double(), truth, rtol=2**-7, atol=0.01 * truth.abs().max()
            )

    assert_close(few_rows(x, norm, layers, Ending()), exact)
    gated = few_rows(x, norm, [Layer(matrices[0][:18]), layers[2]], Ending("gelu"))
    assert_close(gated, [F.gelu(exact[0][..., :18] - layers[0].bias[:18]) * exact[2]])
    for interleaved in (False, True):
        cos, sin = new(rows, 1, 24, grad=False), new(rows, 1, 24, dtype=FLOAT, grad=False)
        heads = [y.view(rows, -1, 1, 24) for y in exact[:2]]
        turned = [rotated(y, cos, sin, interleaved).view(rows, 1, -1) for y in heads]
        rotation = Rotation(cos, sin, None, None, 0, 0, interleaved, BRAIN)
        assert_close(few_rows(x, norm, layers, rotating(rotation)), [*turned, exact[2]])


def every_op(x, weight, vector, down, up):
    """A small block, for the tests of torch's transforms."""
    layer = Layer(weight, vector, down, up)
    hidden, x = Norm(vector, vector, 1e-6, 0.0, True, x.dtype).fork(x)
    q, k, hidden = run_branch(hidden, [layer, Layer(weight)], forks=True)
    angles = torch.ones(x.size(0), 16, device=x.device).cumsum(0)
    q, k = (y.view(1, -1, 2, 16).transpose(1, 2) for y in (q, k))
    q, k = torchlass.rope(q, k, angles.cos(), angles.sin(), query_weight=vector[:16])
    mixed = (q + k).transpose(1, 2).flatten(2)[0] + hidden
    return run_branch(mixed, [layer] * 3, x, activation="silu")[0]


def every_op_in_torch(x, weight, vector, down, up):
    layer = partial(adapted, weight=weight, bias=vector, down=down, up=up, scale=1)
    hidden = F.layer_norm(x, [32], vector, vector, 1e-6)
    angles = torch.ones(x.size(0), 16, device=x.device).cumsum(0).double()
    q, k = (y.view(1, -1, 2, 16).transpose(1, 2) for y in (layer(hidden), F.linear(hidden, weight)))
    q, k = (rotated(y, angles.cos(), angles.sin()) for y in (rms(q, vector[:16]), k))
    mixed = (q + k).transpose(1, 2).flatten(2)[0] + hidden
    return layer(F.silu(layer(mixed)) * layer(mixed)) + x


@pytest.fixture
def leaves(new):
    tensors = new(10, 32), new(32, 32) / 8, new(32) / 2, new(8, 32) / 8, new(32, 8) / 8
    return [tensor.detach().requires_grad_() for tensor in tensors]


def assert_all_near(found, exact, within=0.04):
    for actual, truth in zip(found, exact, strict=True):
        assert (actual.double() - truth).norm() <= within * truth.norm()


def test_second_derivatives(leaves):
    def penalty(function, tensors):
        (first,) = torch.autograd.grad(
            function(*tensors).square().sum(), tensors[0], create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), tensors)

    assert_all_near(
        penalty(every_op, leaves), penalty(every_op_in_torch, as_float64(*leaves)), 0.08
    )


def test_batched_gradients(leaves):
    grads, wide = torch.randn(3, 10, 32).to(leaves[0]), as_float64(*leaves)
    found = torch.autograd.grad(every_op(*leaves), leaves, grads, is_grads_batched=True)
    assert_all_near(
        found,
        torch.autograd.grad(every_op_in_torch(*wide), wide, grads.double(), is_grads_batched=True),
    )


def test_compiled_with_symbolic_sizes(leaves, device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(every_op, fullgraph=True, backend=backend)
    for rows in (10, 7):
        tensors = [leaves[0][:rows].detach().requires_grad_(), *leaves[1:]]
        torch._dynamo.mark_dynamic(tensors[0], 0)
        wide, grad = as_float64(*tensors), torch.randn_like(tensors[0])
        with torch.compiler.set_stance("default" if rows == 10 else "fail_on_recompile"):
            output = compiled(*tensors)
        exact = every_op_in_torch(*wide)
        assert_all_near(
            [output, *gradients(output, tensors, grad)], [exact, *gradients(exact, wide, grad)]
        )


@pytest.mark.gpu
def test_in_a_cuda_graph_with_the_same_bits():
    tensors = [
        torch.randn(s, device="cuda").div(4).bfloat16().requires_grad_()
        for s in [(3000, 32), (32, 32), (32,), (8, 32), (32, 8)]
    ]

    def step():
        output = every_op(*tensors)
        return [output.detach(), *gradients(output, tensors, output.detach())]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, found, expected))


def test_on_the_cpu_they_give_torchs_results():
    x, weight = torch.randn(3, 16, dtype=torch.float64), torch.randn(16, dtype=torch.float64)
    torch.testing.assert_close(torchlass.norm(x, weight), F.rms_norm(x, [16], weight, 1e-6))
    torch.testing.assert_close(torchlass.linears(x, [x, x[:2]]), (x @ x.T, x @ x[:2].T))
    q = x[None, None]
    torch.testing.assert_close(
        torchlass.rope(q, q, x.cos(), x.sin())[1], rotated(q, x.cos(), x.sin())
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: torchlass.norm(x, kind="batch"), "kind must be 'rms' or 'layer'"),
        (lambda x: torchlass.norm(x, x[0, :8]), r"weight must have shape \[16\], but has \[8\]"),
        (lambda x: torchlass.norm(x.long()), "must be floating point"),
        (lambda x: torchlass.rope(x, x, x, x), r"must be \[batch, heads, positions, width\]"),
        (lambda x: torchlass.rope(x[None, None], x[None, None], x[:2], x[:2]), "cos must be"),
        (lambda x: torchlass.rope(x[None, None], x[None, None].half(), x, x), "one floating dtype"),
        (lambda x: torchlass.linears(x, x), "a sequence of tensors"),
        (lambda x: torchlass.linears(x, [x], [None, None]), "1 weights, but 2 biases"),
        (lambda x: torchlass.linears(x, [x, x[:, :8]]), "inner dimensions must match"),
        (lambda x: torchlass.linears(x, [x, x.half()]), "must have the dtype"),
    ],
)
def test_bad_input_is_named(call, message, built):
    with kernels_on("cpu"), pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        call(torch.ones(4, 16, dtype=BRAIN))


@pytest.mark.parametrize("reader", [None, "weight", "adapter"])
def test_layers_keep_their_input_only_for_a_gradient_that_reads_it(reader, new):
    x, saved = new(5, 16), []
    tensors = [x, new(8, 16, grad=reader == "weight"), new(8), *new(2, 8, 16, grad=False)]
    tensors += [new(*shape) for shape in [(8, 16), (8, 8), (8, 16), (8, 8)]]

    def layers(x, first, bias, second, third, *adapters):
        dropped = None if reader == "adapter" else x.triu()
        return [
            Layer(first, bias, *adapters[:2], x.tril()),
            Layer(second, None, *adapters[2:], dropped),
            Layer(third),
        ]

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        found = run_branch(x, layers(*tensors))
    assert any(t.data_ptr() == x.data_ptr() for t in saved) == bool(reader)

    wide = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
    exact = [
        F.linear(wide[0], weight, bias)
        + (0 if down is None else (wide[0] if dropped is None else dropped) @ down.T @ up.T)
        for weight, bias, down, up, dropped, _ in layers(*wide)
    ]
    grads = [torch.randn_like(y) for y in found]
    for create_graph in (False, True):
        ours, theirs = (
            torch.autograd.grad(
                outputs, [t for t in leaves if t.requires_grad], grads, True, create_graph
            )
            for outputs, leaves in ((found, tensors), (exact, wide))
        )
        for grad, truth in zip(ours, theirs, strict=True):
            assert (grad - truth).norm() <= 0.02 * truth.norm()
