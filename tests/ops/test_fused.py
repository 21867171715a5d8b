"""linear with an activation, mlp and gated_mlp, on each GPU kernel and on the CPU reference."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import torchlass
from support.checking import (
    DTYPES,
    as_float64,
    assert_exact,
    base_config,
    embed,
    gradients,
    integers,
    precision,
    preferring,
)
from support.converting import kernels_on
from torchlass._runtime.activations import ACTIVATIONS
from torchlass._spec.dtypes import FLOATS
from torchlass._spec.families import BUILT_IN, FAMILIES


@pytest.fixture(
    params=["reference", *(pytest.param(k, marks=pytest.mark.gpu) for k in ("hopper", "portable"))]
)
def fused(request, built, float32_on_the_reference_too):
    """The three functions and their device. On the CPU they run the host reference."""
    if request.param == "reference":
        ops = torch.ops.torchlass

        def linear(x, weight, bias=None, *, activation="", residual=None):
            return ops.activated_linear(
                x, weight, bias, residual, None, "", activation, [], [], [], []
            )

        with kernels_on("cpu"):
            yield SimpleNamespace(
                linear=linear, mlp=torchlass.mlp, gated_mlp=torchlass.gated_mlp, device="cpu"
            )
        return
    if request.param == "hopper":
        request.getfixturevalue("hopper")
    with preferring(lambda config: config.kernel == request.param):
        yield SimpleNamespace(
            linear=torchlass.linear, mlp=torchlass.mlp, gated_mlp=torchlass.gated_mlp, device="cuda"
        )


def eager_linear(x, weight, bias=None, *, activation, residual=0):
    return ACTIVATIONS[activation](F.linear(x, weight, bias)) + residual


def eager_mlp(x, up, down, up_bias=None, down_bias=None, *, activation, residual=0):
    return F.linear(eager_linear(x, up, up_bias, activation=activation), down, down_bias) + residual


def eager_gated_mlp(
    x, gate, up, down, gate_bias=None, up_bias=None, down_bias=None, *, activation, residual=0
):
    hidden = eager_linear(x, gate, gate_bias, activation=activation) * F.linear(x, up, up_bias)
    return F.linear(hidden, down, down_bias) + residual


EAGER = {"linear": eager_linear, "mlp": eager_mlp, "gated_mlp": eager_gated_mlp}


def shapes_of(op, rows, n, k):
    """The positional tensors, and then the residual."""
    return {
        "linear": [(*rows, k), (n, k), (n,), (*rows, n)],
        "mlp": [(*rows, k), (n, k), (k, n), (n,), (k,), (*rows, k)],
        "gated_mlp": [(*rows, k), (n, k), (n, k), (k, n), (n,), (n,), (k,), (*rows, k)],
    }[op]


def normals(op, rows, n, k, device, dtype=torch.bfloat16):
    shapes = shapes_of(op, rows, n, k)
    scales = [
        shape[-1] ** -0.5 if 0 < i < len(shapes) - 1 and len(shape) == 2 else 1
        for i, shape in enumerate(shapes)
    ]
    return [
        (scale * torch.randn(shape, device=device)).to(dtype).requires_grad_()
        for shape, scale in zip(shapes, scales, strict=True)
    ]


def sparse_integers(op, rows, n, k, device, density=0.25):
    """So few non-zeros that a ReLU network's hidden values are exact in float16."""
    tensors = [
        integers(*shape, dtype=torch.float16, device=device) for shape in shapes_of(op, rows, n, k)
    ]
    return [(t * (torch.rand_like(t) < density)).requires_grad_() for t in tensors]


def results(function, tensors, grad=None, **options):
    output = function(*tensors[:-1], residual=tensors[-1], **options)
    if grad is None:
        return output
    return [output, *gradients(output, [t for t in tensors if t.requires_grad], grad)]


def check_exact(function, op, tensors, **options):
    grad = integers(*tensors[-1].shape, device=tensors[0].device)
    expected = results(EAGER[op], as_float64(*tensors), grad, activation="relu")
    for actual, exact in zip(
        results(function, tensors, grad, activation="relu", **options), expected, strict=True
    ):
        assert_exact(actual, exact)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("op", EAGER)
def test_no_further_from_float64_than_eager(fused, op, activation, dtype):
    for n, k in [(264, 136), (203, 131)]:
        tensors = normals(op, (3, 50), n, k, fused.device, dtype)
        grad = torch.randn_like(tensors[-1])
        ours = results(getattr(fused, op), tensors, grad, activation=activation)
        eager = results(EAGER[op], tensors, grad, activation=activation)
        exact = results(EAGER[op], as_float64(*tensors), grad, activation=activation)
        assert ours[0].is_contiguous()
        for actual, theirs, truth in zip(ours, eager, exact, strict=True):
            assert actual.dtype == dtype
            assert (actual - truth).norm() <= 1.5 * (theirs - truth).norm()


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [((), 8, 8), ((1,), 1, 1), ((0,), 8, 8), ((5,), 0, 8), ((5,), 8, 0), ((2, 9), 41, 23)],
    ids=str,
)
def test_odd_and_empty_sizes(fused, op, rows, n, k):
    check_exact(getattr(fused, op), op, sparse_integers(op, rows, n, k, fused.device))


@pytest.mark.parametrize("op", ["mlp", "gated_mlp"])
@pytest.mark.parametrize("recompute", [False, True])
def test_any_subset_of_frozen_inputs(fused, op, recompute):
    tensors = sparse_integers(op, (9,), 24, 16, fused.device)
    for trained in itertools.chain(
        *(itertools.combinations(range(len(tensors)), size) for size in (1, 2, len(tensors)))
    ):
        for i, tensor in enumerate(tensors):
            tensor.requires_grad_(i in trained)
        check_exact(getattr(fused, op), op, tensors, recompute=recompute)


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize("layout", [{"transposed": True}, {"offset": 1, "pad": 1}], ids=str)
def test_any_layout(fused, op, layout):
    tensors = sparse_integers(op, (40,), 72, 56, fused.device)
    check_exact(
        getattr(fused, op),
        op,
        [embed(t.detach(), **layout).requires_grad_() if t.dim() == 2 else t for t in tensors],
    )


def test_gate_and_up_as_halves_of_one_weight(fused):
    x, gate, up, *rest = sparse_integers("gated_mlp", (9,), 40, 24, fused.device)
    check_exact(fused.gated_mlp, "gated_mlp", [x, *torch.cat([up, gate]).chunk(2)[::-1], *rest])


@pytest.mark.parametrize(
    ("op", "recompute", "kept"),
    [("mlp", False, 1), ("gated_mlp", False, 2), ("mlp", True, 0), ("gated_mlp", True, 0)],
)
def test_one_node_that_keeps_few_hidden_tensors(fused, op, recompute, kept):
    tensors = normals(op, (9,), 40, 24, fused.device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.shape) or t, lambda t: t
    ):
        output = results(getattr(fused, op), tensors, recompute=recompute)
    assert saved.count((9, 40)) == kept
    assert {node.name() for node, _ in output.grad_fn.next_functions} == {
        "torch::autograd::AccumulateGrad"
    }


def test_pre_activation_is_kept_only_for_a_gradient(fused):
    tensors = normals("linear", (9,), 40, 24, fused.device)
    for trained, kept in [(tensors[-1:], []), (tensors[:1], [(40, 24), (9, 40)])]:
        for tensor in tensors:
            tensor.requires_grad_(any(tensor is t for t in trained))
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, saved=saved: saved.append(t.shape) or t, lambda t: t
        ):
            results(fused.linear, tensors, activation="gelu")
        assert saved == kept


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_large_arguments_and_infinities(fused, activation, monkeypatch):
    # On some CPUs oneDNN's GELU of infinity is NaN, where torch's own kernel gives infinity.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    values = [0, 1e-3, 6, 20, 100, 1e4, 1e18, torch.inf, torch.nan]
    bias = (
        torch.tensor([*values, *(-v for v in values)], device=fused.device)
        .bfloat16()
        .requires_grad_()
    )
    x, weight = bias.new_zeros(1, 8), bias.new_zeros(len(bias), 8)
    wide = bias.detach().float().requires_grad_()
    expected = ACTIVATIONS[activation](wide)
    close = functools.partial(torch.testing.assert_close, equal_nan=True, rtol=2**-7, atol=1e-6)
    close(fused.linear(x, weight, bias, activation=activation)[0].float(), expected)

    # Through an MLP, for the fused derivative.
    ones = bias.new_ones(1, len(bias))
    (slope,) = torch.autograd.grad(fused.mlp(x, weight, ones, bias, activation=activation), bias)
    (expected_slope,) = torch.autograd.grad(expected.sum(), wide)
    close(slope.float(), expected_slope)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_over_the_whole_range(fused, activation, dtype, create_graph):
    largest = torch.finfo(dtype).max
    sizes = torch.tensor([300, 40000, min(1e20, largest), largest], dtype=dtype)
    bias = torch.cat([-sizes, sizes]).to(fused.device).requires_grad_()
    x, weight = bias.new_zeros(1, 8), bias.new_zeros(len(bias), 8)
    expected = (bias > 0) * (bias / 2 if activation == "relu2" else 0.25)
    for y in (
        fused.linear(x, weight, bias, activation=activation),
        fused.mlp(x, weight, bias.new_ones(1, len(bias)), bias, activation=activation),
    ):
        (grad,) = torch.autograd.grad(y, bias, torch.full_like(y, 0.25), create_graph=create_graph)
        torch.testing.assert_close(grad, expected.to(dtype), rtol=1e-6, atol=0)


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize("n", [24, 21])
def test_a_batch_of_gradients_at_once(fused, op, n):
    tensors = sparse_integers(op, (5,), n, 16, fused.device)
    grads = integers(3, *tensors[-1].shape, dtype=torch.float16, device=fused.device)
    y = results(getattr(fused, op), tensors, activation="relu")

    def backward(grad, **options):
        return torch.autograd.grad(y, tensors, grad, retain_graph=True, **options)

    expected = tuple(map(torch.stack, zip(*map(backward, grads), strict=True)))
    for actual in (backward(grads, is_grads_batched=True), torch.vmap(backward)(grads)):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize("activation", ["relu", ""])
def test_compiled_autograd(fused, op, activation):
    tensors = sparse_integers(op, (5,), 24, 16, fused.device)
    tensors[-1] = tensors[-1][:1].detach().requires_grad_()
    options = {"activation": "relu"} if activation or op != "linear" else {}
    expected = torch.autograd.grad(results(getattr(fused, op), tensors, **options).sum(), tensors)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        results(getattr(fused, op), tensors, **options).sum().backward()
    torch.testing.assert_close([t.grad for t in tensors], list(expected), rtol=0, atol=0)


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize("recompute", [False, True])
def test_double_backward(fused, op, recompute):
    def penalty_gradients(function, tensors, **options):
        output = results(function, tensors, activation="silu", **options)
        first = torch.autograd.grad(output.square().sum(), tensors, create_graph=True)
        penalty = first[0].float().square().sum() + first[1].float().square().sum() / 64
        return torch.autograd.grad(penalty, tensors)

    tensors = normals(op, (2, 3), 16, 8, fused.device, torch.float16)
    options = {} if op == "linear" else {"recompute": recompute}
    expected = penalty_gradients(EAGER[op], as_float64(*tensors))
    for actual, exact in zip(
        penalty_gradients(getattr(fused, op), tensors, **options), expected, strict=True
    ):
        assert (actual - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("op", EAGER)
def test_float32_grad_dtype_gets_the_accumulator(fused, op):
    tensors = sparse_integers(op, (3000,), 24, 16, fused.device)
    for tensor in tensors[1:-1]:
        tensor.grad_dtype = torch.float32
    grad = integers(*tensors[-1].shape, device=fused.device).abs() * 3 + 1
    expected = results(EAGER[op], as_float64(*tensors), grad, activation="relu")
    results(getattr(fused, op), tensors, activation="relu").backward(grad.half())
    for tensor, exact in zip(tensors[1:-1], expected[2:-1], strict=True):
        assert tensor.grad.dtype == torch.float32
        assert_exact(tensor.grad, exact)
    assert any(not torch.equal(tensor.grad, tensor.grad.half().float()) for tensor in tensors[1:-1])


@pytest.mark.parametrize("op", EAGER)
def test_autocast_keeps_a_float32_residual(fused, op):
    tensors = [
        t.detach().float().requires_grad_() for t in sparse_integers(op, (9,), 24, 16, fused.device)
    ]
    with torch.autocast(fused.device, torch.float16):
        check_exact(getattr(fused, op), op, tensors)
        assert results(getattr(fused, op), tensors, activation="relu").dtype == torch.float32
        assert getattr(fused, op)(*tensors[:-1], activation="relu").dtype == torch.float16


@pytest.mark.parametrize("op", EAGER)
def test_float32_takes_a_16_bit_residual(fused, op):
    *tensors, residual = sparse_integers(op, (9,), 24, 16, fused.device)
    check_exact(getattr(fused, op), op, [*(t.float() for t in tensors), residual])


@pytest.mark.parametrize("bias_shape", [(), (1,), (24,), (9, 1), (9, 24)], ids=str)
def test_any_bias_shape_and_a_residual_alone(fused, bias_shape):
    x, weight, _, residual = sparse_integers("linear", (9,), 24, 16, fused.device)
    bias = integers(*bias_shape, dtype=x.dtype, device=fused.device, grad=True)
    check_exact(fused.linear, "linear", [x, weight, bias, residual])
    assert_exact(
        fused.linear(x, weight, bias, residual=residual), F.linear(x, weight) + bias + residual
    )


@pytest.mark.parametrize("op", EAGER)
@pytest.mark.parametrize("n", [24, 21])
def test_compiles_with_a_symbolic_token_count(fused, op, n):
    torch.compiler.reset()
    compiled = torch.compile(getattr(fused, op), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (40, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            check_exact(compiled, op, sparse_integers(op, (3, tokens), n, 16, fused.device))


def test_bad_input_is_named(fused):
    x, gate, up, down, *_ = normals("gated_mlp", (9,), 24, 16, fused.device)
    known = "'swish'; the known ones are relu, relu2, gelu, gelu_tanh, quick_gelu, silu"
    with pytest.raises(ValueError, match=known):
        fused.linear(x, up, activation="swish")
    with pytest.raises(ValueError, match=known):
        fused.mlp(x, up, down, activation="swish")
    with pytest.raises(
        RuntimeError, match=r"as many columns as up_weight has rows.*\[24, 16\] and \[24, 16\]"
    ):
        fused.mlp(x, up, up)
    with pytest.raises(RuntimeError, match=r"one shape.*\[8, 16\] and \[24, 16\]"):
        fused.gated_mlp(x, gate[:8], up, down)
    with pytest.raises(RuntimeError, match=r"residual.* \[8, 16\] does not broadcast"):
        fused.mlp(x, up, down, residual=x[:8])


@pytest.mark.filterwarnings("ignore:torchlass is running on torch's own ops")
@pytest.mark.parametrize("op", EAGER)
def test_cpu_tensors_go_to_torch(op):
    options = {} if op == "linear" else {"recompute": True}
    check_exact(getattr(torchlass, op), op, sparse_integers(op, (9,), 24, 16, "cpu"), **options)


FUSED_MENU = list(
    dict.fromkeys(
        base_config(t)
        for name, family in FAMILIES.items()
        if name != "linear" and name in BUILT_IN
        for t in family.tilings
        if "bfloat16" in t.dtypes
    )
)


@pytest.mark.gpu
@pytest.mark.parametrize("config", FUSED_MENU, ids=str)
@pytest.mark.parametrize("op", EAGER)
def test_every_fused_kernel(op, config, hopper):
    variants = [
        config,
        replace(config, cluster=(2, 1)),
        replace(config, cluster=(1, 2)),
        replace(config, split_k=3, reduction="cluster"),
    ]
    for variant, (m, n, k) in itertools.product(variants, [(2100, 2312, 264), (3, 333, 395)]):
        with preferring(variant.__eq__):
            check_exact(getattr(torchlass, op), op, sparse_integers(op, (m,), n, k, "cuda", 0.08))


FUSED_FLOAT_MENU = dict.fromkeys(
    (base_config(t), dtype)
    for name in ("activation", "gated")
    for t in FAMILIES[name].tilings
    for dtype in FLOATS
    if dtype in t.dtypes
)


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "dtype"), FUSED_FLOAT_MENU, ids=str)
def test_every_fused_float32_kernel(config, dtype, hopper):
    variants = [
        config,
        replace(config, cluster=(2, 1)),
        replace(config, split_k=3, reduction="cluster"),
    ]
    for variant, op, (m, n, k) in itertools.product(
        variants, EAGER, [(1100, 1312, 264), (3, 333, 395)]
    ):
        tensors = [
            t.detach().float().requires_grad_()
            for t in sparse_integers(op, (m,), n, k, "cuda", 0.08)
        ]
        with precision(dtype), preferring(variant.__eq__):
            check_exact(getattr(torchlass, op), op, tensors)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "frozen", "gemms"),
    [("mlp", False, 6), ("mlp", True, 4), ("gated_mlp", False, 7), ("gated_mlp", True, 4)],
)
def test_an_mlp_runs_nothing_but_its_gemms(op, frozen, gemms):
    tensors = normals(op, (2048,), 2048, 1024, "cuda")
    for tensor in tensors[1:]:
        tensor.requires_grad_(not frozen)
    grad = torch.randn_like(tensors[-1])
    with (
        torchlass.record() as calls,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        results(getattr(torchlass, op), tensors, grad)
        torch.cuda.synchronize()
    kernels = [
        event.name
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    assert len(calls) == gemms <= len(kernels)
    assert all(name.startswith("void torchlass") for name in kernels)


@pytest.mark.gpu
def test_fused_shapes_can_be_tuned():
    tensors = sparse_integers("gated_mlp", (40,), 72, 56, "cuda")
    with torchlass.tune():
        check_exact(torchlass.gated_mlp, "gated_mlp", tensors)
    families = {problem.family for _, problem in torchlass._plan.tuning._winners}
    assert families >= {"gated", "gated_gradient", "products", "linear"}
