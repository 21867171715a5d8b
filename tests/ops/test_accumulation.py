"""A weight's gradient is added to `.grad` by its own GEMM, unless something could tell."""

import functools

import pytest
import torch

import torchlass
from support.accumulating import Additions
from support.branches import run_branch
from support.checking import assert_exact, choosing, integers
from torchlass._plan import cost_model
from torchlass._plan.candidates import all_configs
from torchlass._weights.format import Layer

ROWS, WIDTH = 40, 24
BRAIN, FLOAT = torch.bfloat16, torch.float32
WAYS = {
    "linear": lambda x, w: torchlass.linear(x, w),
    "activated": lambda x, w: torchlass.linear(x, w, activation="relu"),
    "matmul": lambda x, w: torchlass.matmul(x, w),
    "branch": lambda x, w: run_branch(x, [Layer(w)])[0],
    "biased": lambda x, w: torchlass.linear(x, w, trained_bias(x)),
    "biased and activated": lambda x, w: torchlass.linear(x, w, trained_bias(x), activation="relu"),
    "biased branch": lambda x, w: run_branch(x, [Layer(w, trained_bias(x))])[0],
    "last of an MLP": lambda x, w: torchlass.mlp(x, w.detach().sign(), w, activation="relu"),
    "down": lambda x, w: run_branch(x, [Layer(x[:WIDTH], None, w, x[-WIDTH:])])[0],
    "up": lambda x, w: run_branch(x, [Layer(x[:WIDTH], None, x[-WIDTH:], w, None, 2.0)])[0],
}
every_way = pytest.mark.parametrize("way", WAYS)


def trained_bias(x):
    return x.new_ones(WIDTH).requires_grad_()


def case(way, device, transposed=False):
    """A weight that has a `.grad` of ones, a function for the loss, and the loss's gradient."""
    x, weight = integers(ROWS, WIDTH, device=device), integers(WIDTH, WIDTH, device=device)
    # So that every sum is exact in bfloat16.
    x[2:-2] = 0
    weight = (weight.t() if transposed else weight).requires_grad_()
    weight.grad = torch.ones_like(weight)

    def loss():
        return WAYS[way](x.sign(), weight).sum()

    (grad,) = torch.autograd.grad(loss(), weight)
    assert grad.any()
    return weight, loss, grad


@every_way
@pytest.mark.parametrize("transposed", [False, True])
def test_it_takes_no_pass(way, transposed, device):
    weight, loss, grad = case(way, device, transposed)
    total, version = weight.grad, weight.grad._version
    with Additions() as additions:
        loss().backward()
        loss().backward(inputs=[weight])
    assert weight.grad is total and total._version > version
    assert_exact(total, 1 + 2 * grad.double())
    assert bool(additions.shapes) == (transposed and way in ("down", "up"))


@pytest.mark.parametrize("shape", [(264, 200), (77, 131)])
@pytest.mark.parametrize("dtypes", [(BRAIN, BRAIN), (BRAIN, FLOAT), (FLOAT, FLOAT)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_config_adds_in_place(has_bias, dtypes, shape, backend):
    device, ranked = backend.device, functools.cache(cost_model.ranked)
    x, grad = (integers(600, width, dtype=dtypes[0], device=device) for width in shape[::-1])
    weight = integers(*shape, dtype=dtypes[0], device=device, grad=True)
    weight.grad_dtype, before = dtypes[1], integers(*shape, dtype=dtypes[1], device=device)
    bias = integers(shape[0], dtype=dtypes[0], device=device, grad=True) if has_bias else None
    output, sums = backend.ops.linear(x, weight, bias), grad.double().sum(0).to(dtypes[0])
    exact = (before + grad.double().T @ x.double()).to(before.dtype)
    wrong = []
    # The host reference has no configs.
    for rank in range(len(all_configs()) if device == "cuda" else 1):
        weight.grad = before.clone()
        with choosing(lambda *key, rank=rank: ranked(*key)[rank % len(ranked(*key))]):
            output.backward(grad, retain_graph=True)
        wrong.append((weight.grad != exact).any())
        if has_bias:
            wrong[-1] |= (bias.grad != sums).any()
            bias.grad = None
    assert not torch.stack(wrong).nonzero().tolist()


@every_way
def test_a_backward_for_something_else_leaves_it_alone(way, device):
    weight, loss, _ = case(way, device)
    other = torch.ones((), device=device, requires_grad=True)
    (loss() * other).backward(inputs=[other])
    assert (weight.grad == 1).all()


@every_way
@pytest.mark.parametrize("hook", ["tensor", "before", "after", "accumulated"])
def test_a_hook_gets_the_gradient(way, hook, device):
    weight, loss, grad = case(way, device)
    accumulator, seen = torch.autograd.graph.get_gradient_edge(weight).node, []
    {
        "tensor": lambda: weight.register_hook(seen.append),
        "before": lambda: accumulator.register_prehook(seen.extend),
        "after": lambda: accumulator.register_hook(lambda _, grads: seen.extend(grads)),
        "accumulated": lambda: weight.register_post_accumulate_grad_hook(
            lambda leaf: seen.append(leaf.grad - 1)
        ),
    }[hook]()
    loss().backward()
    assert len(seen) == 1 and torch.equal(seen[0], grad) and torch.equal(weight.grad, 1 + grad)


@every_way
def test_a_hook_on_the_layers_node_gets_it(way, device):
    _, loss, grad = case(way, device)
    total, seen = loss(), []
    total.grad_fn.next_functions[0][0].register_hook(lambda grads, _: seen.extend(grads))
    total.backward()
    assert any(each is not None and torch.equal(each, grad) for each in seen)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@every_way
def test_a_graph_is_made_of_the_sum(way, device):
    weight, loss, grad = case(way, device)
    before, scale = weight.grad, torch.ones((), device=device, requires_grad=True)
    (loss() * scale).backward(create_graph=True)
    assert (before == 1).all() and weight.grad.requires_grad and torch.equal(weight.grad, 1 + grad)


@pytest.mark.parametrize("way", ["linear", "branch"])
def test_a_node_that_is_called_by_hand_returns_it(way, device):
    weight, loss, grad = case(way, device)
    inner, found = loss(), []
    node = inner.grad_fn.next_functions[0][0]
    ones = torch.ones(ROWS, WIDTH, dtype=weight.dtype, device=device)
    outer = loss()
    outer.grad_fn.next_functions[0][0].register_prehook(
        lambda _: found.extend(getattr(node, "apply", node)(ones))
    )
    outer.backward()
    assert any(each is not None and torch.equal(each, grad) for each in found)
    assert torch.equal(weight.grad, 1 + grad)


def test_one_matrix_in_several_adapters(device):
    x, up = integers(3, WIDTH, device=device).sign(), integers(8, 8, device=device).sign()
    down = integers(8, WIDTH, device=device, grad=True)

    def loss():
        layers = [Layer(x.new_zeros(8, WIDTH), None, down, up)] * 3
        return sum(output.sum() for output in run_branch(x, layers))

    (grad,) = torch.autograd.grad(loss(), down)
    loss().backward(), loss().backward()
    assert grad.any() and torch.equal(down.grad, 2 * grad)


def test_float32_weights_under_autocast(device):
    x = integers(ROWS, WIDTH, device=device)
    weights = [integers(WIDTH, WIDTH, dtype=torch.float32, device=device, grad=True) for _ in "ud"]
    with torch.autocast(device, torch.bfloat16):
        losses = [torchlass.mlp(x, *weights, activation="relu").sum() for _ in range(2)]
    losses[0].backward()
    once = [weight.grad.clone() for weight in weights]
    with Additions() as additions:
        losses[1].backward()
    assert not additions.shapes
    for weight, grad in zip(weights, once, strict=True):
        assert torch.equal(weight.grad, 2 * grad)


@pytest.mark.parametrize("dtype", [BRAIN, FLOAT])
@pytest.mark.parametrize(("hidden", "width", "offset"), [(256, 128, 0), (131, 77, 3)])
def test_fp8_weights(dtype, hidden, width, offset, device, request):
    """Their totals lie in one buffer, as a bucket's do, and one is transposed."""
    if device == "cuda":
        request.getfixturevalue("hopper")
    x = torch.randn(ROWS, width, device=device).bfloat16()
    shapes = [(hidden, width), (hidden, width), (width, hidden), (width, width), (width, width)]
    weights = [(torch.randn(each, device=device) / 8).to(dtype) for each in shapes]
    weights[-1] = weights[-1].t()
    weights = [weight.requires_grad_() for weight in weights]

    def loss():
        with torch.autocast(device, BRAIN):
            y = torchlass.gated_mlp(x, *weights[:3], activation="silu", fp8=True)
            y = torchlass.linear(y, weights[3], y.new_ones(width).requires_grad_(), fp8=True)
            return torchlass.linear(y, weights[4], fp8=True).float().square().sum()

    grads = torch.autograd.grad(loss(), weights)
    sizes = [offset, *(weight.numel() for weight in weights[:-1]), 8]
    before, *totals, after = torch.ones(sum(sizes), dtype=dtype, device=device).split(sizes)
    for weight, total in zip(weights, [*totals, None], strict=True):
        weight.grad = torch.ones_like(weight) if total is None else total.view_as(weight)
    with Additions() as additions:
        loss().backward()
    assert (before == 1).all() and (after == 1).all()
    assert additions.count == 1 and additions.shapes == {(width, width)}
    for weight, grad in zip(weights, grads, strict=True):
        assert grad.abs().mean() > 1
        torch.testing.assert_close(weight.grad.float(), 1 + grad.float(), rtol=2**-6, atol=2**-6)


def test_a_hook_gets_an_fp8_weights_gradient(device):
    x, seen = integers(ROWS, WIDTH, device=device), []
    weight = integers(WIDTH, WIDTH, device=device, grad=True)
    weight.grad = torch.ones_like(weight)
    weight.register_hook(seen.append)
    torchlass.linear(x, weight, fp8=True).sum().backward()
    assert seen[0].any() and torch.equal(weight.grad, 1 + seen[0])


@pytest.mark.parametrize("classes", [64, 77])
def test_the_output_layer(classes, device):
    x = torch.randn(ROWS, WIDTH, device=device).bfloat16()
    weight = torch.randn(classes, WIDTH, device=device).bfloat16().requires_grad_()
    target = torch.randint(classes, (ROWS,), device=device)
    torchlass.linear_cross_entropy(x, weight, target).backward()
    once = weight.grad.clone()
    with Additions() as additions:
        torchlass.linear_cross_entropy(x, weight, target).backward()
    assert not additions.shapes
    torch.testing.assert_close(weight.grad, 2 * once, rtol=2**-6, atol=2**-8 * once.abs().max())
