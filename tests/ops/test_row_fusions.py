"""Residuals after dropout or a scale, and norms with a sum, a gate or samples, against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.checking import as_float64, assert_rounded_once, embed
from support.passes import Operators
from torchlass._ops.block.gated_norm import gated_norm
from torchlass._ops.block.norm import Norm, as_vector_for
from torchlass._runtime.activations import ACTIVATIONS
from torchlass._runtime.native import operators

HALF, BRAIN, FLOAT = torch.float16, torch.bfloat16, torch.float32
# Those of the branch, and of all else.
DTYPES = [(HALF, HALF), (BRAIN, BRAIN), (BRAIN, FLOAT)]
# It doubles what it keeps, so the dropped branch is not rounded.
DROPOUT = 0.5


@pytest.fixture
def new(device):
    def make(*shape, dtype=BRAIN):
        return torch.randn(shape, device=device).to(dtype).requires_grad_()

    return make


def many(device):
    """Rows enough that a GPU's blocks take several each."""
    return 5 if device == "cpu" else 1501


def check(function, formula, tensors, kernel):
    torch.manual_seed(1)
    trained = [x.requires_grad for x in tensors]
    with Operators() as ran:
        output = function(*tensors)
        grad = torch.randn_like(output)
        found = torch.autograd.grad(output, [x for x in tensors if x.requires_grad], grad)
    assert ran.counts[kernel] == 1 and not ran.counts["mul"] + ran.counts["add"]
    wide = as_float64(*tensors)
    exact = formula(*wide)
    leaves = [x for x, is_trained in zip(wide, trained, strict=True) if is_trained]
    truth = torch.autograd.grad(exact, leaves, grad.double())
    for actual, expected in zip([output, *found], [exact, *truth], strict=True):
        assert_rounded_once(actual.detach(), expected.detach())


def kept(like, dropout):
    """The factors that torch's own dropout draws, after the seed of `check`."""
    torch.manual_seed(1)
    return F.dropout(torch.ones_like(like), dropout).double()


def normed(x, weight, bias, centers, offset=0.0):
    x = x - x.mean(-1, keepdim=True) if centers else x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-5) * (weight + offset) + bias


@pytest.mark.parametrize(("narrow", "dtype"), DTYPES)
@pytest.mark.parametrize("width", [8, 520, 8192])
def test_a_sum_after_dropout_or_a_number(width, narrow, dtype, new, device):
    x, stream = new(2, many(device), width, dtype=narrow), new(2, many(device), width, dtype=dtype)
    for dropout, factor in [(DROPOUT, 1.0), (0.0, -0.22)]:
        check(
            lambda x, r, how=(dropout, factor): operators().residual(x, r, None, *how, dtype),
            lambda y, r, scale=kept(x, dropout) * factor: r + y * scale,  # noqa: B008
            [x, stream],
            "add_residual_backward",
        )


def vector_shapes(rows, width):
    """For all of three samples' rows, for each sample, and for each row."""
    return [(width,), (1, 1, width), (3, 1, width), (3, rows, width)]


@pytest.mark.parametrize(("narrow", "dtype"), DTYPES)
@pytest.mark.parametrize("width", [8, 520, 5120])
def test_a_sum_after_a_scale(width, narrow, dtype, new, device):
    rows = many(device)
    x, stream = new(3, rows, width, dtype=narrow), new(3, rows, width, dtype=dtype)
    for shape in vector_shapes(rows, width):
        check(
            lambda x, r, a: operators().residual(x, r, a, 0.0, 1.0, dtype),
            lambda x, r, a: r + x * a,
            [x, stream, new(*shape, dtype=dtype)],
            "add_residual_backward",
        )


@pytest.mark.parametrize(("narrow", "dtype"), DTYPES)
@pytest.mark.parametrize("width", [8, 520, 5120])
def test_a_norm_with_vectors_for_each_sample(width, narrow, dtype, new, device):
    rows = many(device)
    for shape in vector_shapes(rows, width):
        # They are a layer's output, cut in two.
        vectors = [
            x.detach().requires_grad_()
            for x in new(*shape[:-1], 2 * width, dtype=dtype).chunk(2, -1)
        ]
        check(
            lambda x, w, b: Norm(w, b, 1e-5, 1.0, True, narrow).run(x),
            partial(normed, centers=True, offset=1.0),
            [new(3, rows, width, dtype=narrow), *vectors],
            "normalize_backward",
        )


def normed_sum(x, stream, weight, bias, dropout=DROPOUT, factor=1.0, centers=True):
    settings = 1e-5, 0.0, centers, stream.dtype
    return operators().normed_residual(
        x, stream, dropout, factor, stream.dtype, weight, bias, *settings
    )


@pytest.mark.parametrize(("narrow", "dtype"), DTYPES)
@pytest.mark.parametrize("width", [8, 384, 4096])
def test_the_norm_of_a_sum(width, narrow, dtype, new, device):
    # Backward reads the sum as it was rounded, and these values' sums need no rounding.
    x, stream = (
        torch.randint(-20, 21, (2, many(device), width), device=device).to(each).requires_grad_()
        for each in (narrow, dtype)
    )
    for dropout, factor, centers in [(DROPOUT, 1.0, True), (0.0, 0.25, False)]:
        scale = kept(x, dropout) * factor
        check(
            partial(normed_sum, dropout=dropout, factor=factor, centers=centers),
            lambda y, r, w, b, a=scale, c=centers: normed(r + y * a, w, b, c),
            [x, stream, new(width, dtype=dtype), new(width, dtype=dtype)],
            "normalize_sum_backward",
        )


def gated(x, gate, weight, bias, activation="silu", centers=False):
    return gated_norm(x, gate, Norm(weight, bias, 1e-5, 0.0, centers, x.dtype), activation)


@pytest.mark.parametrize(("narrow", "dtype"), DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_norm(activation, narrow, dtype, new, device):
    for width, centers in [(128, False), (4096, True)]:
        rows = [new(2, many(device), width, dtype=narrow) for _ in "xg"]
        check(
            partial(gated, activation=activation, centers=centers),
            lambda x, g, w, b, c=centers: normed(x, w, b, c) * ACTIVATIONS[activation](g),
            [*rows, new(width, dtype=dtype), new(width, dtype=dtype)],
            "normalize_gated_backward",
        )


def every_fusion(x, stream, vector, samples):
    y = operators().residual(x, stream, samples, 0.0, 1.0, x.dtype)
    y = Norm(samples, samples, 1e-5, 1.0, True, x.dtype).run(y)
    y = operators().residual(y, stream, None, DROPOUT, 1.0, x.dtype)
    return gated(normed_sum(y, x, vector, vector), stream, vector, vector)


def every_fusion_in_torch(x, stream, vector, samples):
    def dropped(y):
        return y * F.dropout(y.new_ones(y.shape, dtype=BRAIN), DROPOUT)

    y = stream + dropped(normed(stream + x * samples, samples, samples, True, 1.0))
    y = normed(x + dropped(y), vector, vector, True)
    return normed(y, vector, vector, False) * F.silu(stream)


@pytest.fixture
def leaves(new):
    return [new(3, 10, 32), new(3, 10, 32), new(32), new(3, 1, 32)]


def assert_agree(measure, leaves, function=every_fusion, within=0.05):
    """`measure` gets a function's output and its leaves, and returns tensors."""
    sides = []
    for each, tensors in [(function, leaves), (every_fusion_in_torch, as_float64(*leaves))]:
        torch.manual_seed(1)
        output = each(*tensors)
        sides.append([output, *measure(output, [x for x in tensors if x.requires_grad])])
    for actual, truth in zip(*sides, strict=True):
        assert (actual.double() - truth).norm() <= within * truth.norm()


def of_squares(output, tensors, **options):
    return torch.autograd.grad(output.square().sum(), tensors, **options)


@pytest.mark.parametrize("trained", range(4))
def test_each_tensor_trained_alone(trained, leaves):
    assert_agree(of_squares, [x if i == trained else x.detach() for i, x in enumerate(leaves)])


def test_any_layout(leaves):
    for options in [{"offset": 1}, {"pad": 3}, {"transposed": True}]:
        stream, samples = (embed(x.detach(), **options).requires_grad_() for x in leaves[1::2])
        # A sum's gradient has no strides.
        assert_agree(
            lambda y, x: torch.autograd.grad(y.sum(), x), [leaves[0], stream, leaves[2], samples]
        )


def test_a_branch_whose_mask_is_not_contiguous(new):
    x, stream = new(16, 24).t(), new(24, 16)
    check(
        lambda x, r: operators().residual(x, r, None, DROPOUT, 1.0, BRAIN),
        lambda y, r, scale=kept(x, DROPOUT): r + y * scale,  # noqa: B008
        [x, stream],
        "add_residual_backward",
    )


def test_no_rows(leaves):
    empty = [x[:, :0].detach().requires_grad_() for x in leaves[:2]]
    output = every_fusion(*empty, *leaves[2:])
    assert output.shape == (3, 0, 32) and not any(x.any() for x in of_squares(output, leaves[2:]))


def test_second_derivatives(leaves):
    def penalty(output, tensors):
        firsts = of_squares(output, tensors, create_graph=True)
        return [*firsts, *of_squares(firsts[0], tensors)]

    assert_agree(penalty, leaves, within=0.1)


def test_batched_gradients(leaves):
    grads = torch.randn(2, 3, 10, 32).bfloat16()
    assert_agree(lambda y, x: torch.autograd.grad(y, x, grads.to(y), is_grads_batched=True), leaves)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_masks(reentrant, leaves):
    def accumulated(output, tensors):
        output.square().sum().backward()
        return [x.grad for x in tensors]

    assert_agree(accumulated, leaves, partial(checkpoint, every_fusion, use_reentrant=reentrant))


@pytest.mark.parametrize("recomputes", [False, True])
def test_compiled_with_symbolic_sizes(recomputes, leaves, device):
    function = (
        partial(checkpoint, every_fusion, use_reentrant=False) if recomputes else every_fusion
    )
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(lambda *x: function(*x), fullgraph=True, backend=backend)
    for rows in (10, 7):
        tensors = [x[:, :rows].detach().clone().requires_grad_() for x in leaves[:2]]
        for tensor in tensors:
            torch._dynamo.mark_dynamic(tensor, 1)
        stance = torch.compiler.set_stance("default" if rows == 10 else "fail_on_recompile")
        # Inductor would otherwise draw masks of its own.
        with stance, torch._inductor.config.patch(fallback_random=True):
            assert_agree(of_squares, [*tensors, *leaves[2:]], compiled)


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew_and_follows_the_seed():
    shapes = [(3, 900, 32), (3, 900, 32), (32,), (3, 1, 32)]
    tensors = [torch.randn(s, device="cuda").bfloat16().requires_grad_() for s in shapes]

    def step():
        output = every_fusion(*tensors)
        return [output.detach(), *of_squares(output, tensors)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    torch.manual_seed(1)
    with torch.cuda.stream(stream):
        steps = [step(), step()]
    with torch.cuda.graph(graph, stream=stream):
        found = step()
    torch.manual_seed(1)
    for expected in steps:
        graph.replay()
        assert all(map(torch.equal, found, expected))
    assert not torch.equal(steps[0][0], steps[1][0])


@pytest.mark.parametrize(
    ("shape", "taken"),
    [
        ((16,), (16,)),
        ((1, 16), (1, 1, 16)),
        ((3, 1, 16), (3, 1, 16)),
        ((3, 3, 16), (3, 3, 16)),
        # These vary along the second dimension alone.
        ((3, 16), None),
        ((1, 3, 16), None),
        ((3, 1, 1), None),
        ((1, 1, 1, 16), None),
        ((), None),
    ],
)
def test_which_tensors_count_as_vectors(shape, taken):
    found = as_vector_for(torch.ones(3, 3, 16), torch.ones(shape))
    assert getattr(found, "shape", None) == taken


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda add, x: add(x, x, None, 1.0, 1.0, BRAIN), r"must be in \[0, 1\)"),
        (lambda add, x: add(x, x, x[0, 0], 0.5, 1.0, BRAIN), "dropout or a scale"),
        (lambda add, x: add(x[0], x, None, 0.0, 1.0, BRAIN), "the branch must have shape"),
        (lambda add, x: add(x, x, x[:1], 0.0, 1.0, BRAIN), "the scale must have shape"),
        (lambda add, x: add(x[..., :4], x[..., :4], None, 0.0, 1.0, BRAIN), "a multiple of 8"),
        (lambda _, x: Norm(x[:, :1], x[0, 0], 1e-5, 0.0, True, BRAIN).run(x), "the bias must have"),
        (lambda _, x: gated(x, x[0], None, None), "the gate must have shape"),
        (lambda _, x: normed_sum(*[x.repeat(1, 1, 257)] * 2, None, None), "up to 4096"),
    ],
)
def test_bad_input_is_named(call, message, built):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(operators().residual, torch.ones(3, 4, 16, dtype=BRAIN))
