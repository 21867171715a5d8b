"""Shape rules, gradients and errors, on the GPU and through the CPU reference kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import torchlass
from support.checking import DTYPES, as_float64, assert_exact, embed, gradients, integers


def check_against_torch(ours, theirs, tensors, **options):
    output = ours(*tensors, **options)
    options.pop("out_dtype", None)
    exact_inputs = as_float64(*tensors)
    exact = theirs(*exact_inputs, **options)
    assert_exact(output, exact)
    assert output.is_contiguous()

    grad = integers(*output.shape, device=output.device)
    actual_grads = gradients(output, tensors, grad)
    for tensor, actual, expected in zip(
        tensors, actual_grads, gradients(exact, exact_inputs, grad), strict=True
    ):
        assert actual.dtype == tensor.dtype
        assert_exact(actual, expected)
    return output


def operands(backend, *shapes, dtype=torch.bfloat16):
    return [integers(*shape, dtype=dtype, device=backend.device, grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        [(24, 16), (40, 16)],
        [(16,), (8, 16), (8,)],
        [(2, 3, 5, 13), (7, 13), (7,)],
        [(5, 16), (16,)],
        [(16,), (16,)],
        [(5, 16), (8, 16), ()],
        [(5, 16), (8, 16), (1,)],
        [(5, 16), (8, 16), (5, 1)],
        [(5, 16), (8, 16), (5, 8)],
        [(0, 16), (8, 16), (8,)],
        [(2, 0, 16), (8, 16), (8,)],
        [(5, 0), (8, 0), (8,)],
        [(5, 16), (0, 16), (0,)],
    ],
    ids=str,
)
def test_linear(backend, shapes, dtype):
    check_against_torch(backend.ops.linear, F.linear, operands(backend, *shapes, dtype=dtype))


@pytest.mark.parametrize(
    "shapes",
    [
        [(9,), (9,)],
        [(9,), (9, 5)],
        [(5, 9), (9,)],
        [(2, 5, 9), (9,)],
        [(9,), (2, 9, 5)],
        [(9,), (2, 3, 9, 5)],
        [(5, 9), (9, 7)],
        [(2, 3, 5, 8), (8, 16)],
        [(5, 8), (3, 8, 16)],
        [(3, 5, 8), (3, 8, 16)],
        [(1, 5, 9), (3, 9, 7)],
        [(2, 1, 5, 9), (3, 9, 7)],
        [(1, 1, 5, 9), (3, 9, 7)],
        [(3, 5, 9), (1, 1, 9, 7)],
        [(5, 9), (1, 9, 7)],
        [(9,), (1, 9, 7)],
        [(0, 9), (3, 9, 7)],
        [(5, 0), (3, 0, 7)],
        [(0, 5, 8), (0, 8, 16)],
        [(3, 5, 0), (3, 0, 16)],
    ],
    ids=str,
)
def test_matmul(backend, shapes):
    check_against_torch(backend.ops.matmul, torch.matmul, operands(backend, *shapes))


@pytest.mark.parametrize("input_shape", [(), (8,), (1, 8), (5, 1), (5, 8)], ids=str)
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (-2, 0.5), (0, 3), (1, 0)])
def test_addmm(backend, input_shape, beta, alpha):
    tensors = operands(backend, input_shape, (5, 16), (16, 8))
    check_against_torch(backend.ops.addmm, torch.addmm, tensors, beta=beta, alpha=alpha)


def test_addmm_with_zero_beta_ignores_nan(backend):
    a, b = operands(backend, (5, 16), (16, 8))
    poison = torch.full((5, 8), torch.nan, dtype=a.dtype, device=a.device)
    assert_exact(backend.ops.addmm(poison, a, b, beta=0), a.double() @ b.double())


def test_addmm_with_zero_alpha_ignores_infinities(backend):
    c, a = (t.detach() for t in operands(backend, (16, 16), (16, 16)))
    a[3, 5] = torch.inf
    assert_exact(backend.ops.addmm(c, a, a, beta=2, alpha=0), 2 * c)
    out = torch.empty_like(c)
    torch.ops.torchlass.gemm_into(out, a, a, None, c, 0, 1)
    assert_exact(out, c)


def test_out_under_inference_mode_still_invalidates_a_saved_tensor(backend):
    a, leaf = operands(backend, (8, 8), (8, 8))
    out = integers(8, 8, device=backend.device)
    loss = (out * leaf).sum()
    with torch.inference_mode():
        torchlass._runtime.native.binding.matmul_into(out, a, a, None, "")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_float32_output_is_unrounded_and_differentiable(backend, bias_dtype):
    x, weight = (
        (16 * t.detach() + 1).requires_grad_() for t in operands(backend, (5, 64), (8, 64))
    )
    tensors = [x, weight, *operands(backend, (8,), dtype=bias_dtype)]
    output = check_against_torch(backend.ops.linear, F.linear, tensors, out_dtype=torch.float32)
    assert output.dtype == torch.float32
    assert not torch.equal(output, output.bfloat16().float())


STRIDED = {
    "transposed": lambda t: embed(t, transposed=True),
    "misaligned pointer": lambda t: embed(t, offset=3),
    "odd row stride": lambda t: embed(t, pad=1),
    "misaligned and transposed": lambda t: embed(t, transposed=True, offset=1, pad=1),
    "no unit stride": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "expanded rows": lambda t: t[..., :1, :].expand(t.shape),
    "expanded scalar": lambda t: t.flatten()[0].expand(t.shape),
    "overlapping rows": lambda t: t.as_strided(t.shape, (8, 1)),
}


@pytest.mark.parametrize("restride", STRIDED.values(), ids=STRIDED)
@pytest.mark.parametrize("size", [24, 1096])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_strides_in_operands_and_gradient(backend, restride, size, dtype):
    if size > 100 and backend.device == "cpu":
        size = 40
    x, weight, grad = (
        restride(integers(size, size, dtype=dtype, device=backend.device)) for _ in range(3)
    )
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = backend.ops.linear(x, weight)
    dx, dw = gradients(y, (x, weight), grad)
    assert_exact(y, x.double() @ weight.double().T)
    assert_exact(dx, grad.double() @ weight.double())
    assert_exact(dw, grad.double().T @ x.double())


def test_rows_that_are_not_evenly_spaced(backend):
    x, weight = operands(backend, (4, 6, 16), (8, 16))
    check_against_torch(backend.ops.linear, F.linear, [x.transpose(0, 1)[:, :3], weight])


def test_weight_gradient_has_the_weights_layout(backend):
    x, other = operands(backend, (8, 16), (16, 24))
    (grad,) = torch.autograd.grad(backend.ops.matmul(x, other).sum(), other)
    assert grad.is_contiguous()


def test_float32_grad_dtype_in_either_layout(backend):
    x, dy = (integers(3000, size, device=backend.device).abs() for size in (16, 8))
    weight, other, bias = operands(backend, (8, 16), (16, 8), (8,))
    weight.grad_dtype = other.grad_dtype = bias.grad_dtype = torch.float32
    backend.ops.linear(x, weight).backward(dy)
    backend.ops.addmm(bias, x, other).backward(dy)
    assert weight.grad.dtype == other.grad.dtype == bias.grad.dtype == torch.float32
    assert_exact(weight.grad, dy.double().T @ x.double())
    assert_exact(other.grad, x.double().T @ dy.double())
    assert_exact(bias.grad, dy.double().sum(0))


def test_float32_grad_dtype_in_a_batched_matmul(backend):
    for shapes in [[(2, 8, 900), (2, 900, 8)], [(8, 8), (900, 8, 3)]]:
        tensors = [t.detach().abs().requires_grad_() for t in operands(backend, *shapes)]
        tensors[0].grad_dtype = torch.float32
        exact = as_float64(*tensors)
        grad = (exact[0] @ exact[1]).detach().remainder(200)
        backend.ops.matmul(*tensors).backward(grad.bfloat16())
        assert_exact(tensors[0].grad, gradients(exact[0] @ exact[1], exact, grad)[0])
        assert not torch.equal(tensors[0].grad, tensors[0].grad.bfloat16().float())


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // 2)
        return result


@pytest.mark.parametrize(
    "shapes", [[(64, 64), (32, 64, 2)], [(1, 64, 64), (32, 64, 2)], [(32, 2, 64), (1, 64, 64)]]
)
def test_a_broadcast_matrix_gets_one_gradient_and_not_one_for_each_batch(backend, shapes):
    with LargestTensor() as largest:
        backend.ops.matmul(*operands(backend, *shapes)).sum().backward()
    # Rows of two are padded to eight.
    assert largest.elements <= 4 * 64 * 64


def test_double_backward(backend):
    def penalty_gradients(linear, tensors):
        y = linear(*tensors)
        first = torch.autograd.grad((y * y).sum(), tensors, create_graph=True)
        return torch.autograd.grad(sum(g.sum() for g in first), tensors)

    tensors = operands(backend, (3, 4), (3, 4), (3,), dtype=torch.float16)
    expected = penalty_gradients(F.linear, as_float64(*tensors))
    for actual, exact in zip(penalty_gradients(backend.ops.linear, tensors), expected, strict=True):
        assert_exact(actual, exact)


def test_output_can_be_changed_in_place(backend):
    tensors = operands(backend, (2, 5, 16), (8, 16), (8,))
    check_against_torch(
        lambda *t: backend.ops.linear(*t).relu_(), lambda *t: F.linear(*t).relu_(), tensors
    )


@pytest.mark.parametrize("frozen", [0, 1])
def test_nothing_is_saved_for_a_frozen_operands_gradient(backend, frozen):
    tensors = operands(backend, (5, 16), (8, 16))
    tensors[frozen].requires_grad_(False)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        backend.ops.linear(*tensors).sum().backward()
    assert [t.shape for t in saved] == [tensors[frozen].shape]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_autocast(backend, dtype):
    tensors = operands(backend, (5, 16), (8, 16), (8,), dtype=torch.float32)
    with torch.autocast(backend.device, dtype):
        assert check_against_torch(backend.ops.linear, F.linear, tensors).dtype == dtype
        assert backend.ops.matmul(tensors[0], tensors[1].T).dtype == dtype
        assert backend.ops.addmm(tensors[2], tensors[0], tensors[1].T).dtype == dtype


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("linear", [(4, 8), (3, 9)], r"inner dimensions must match.*\[4, 8\].*\[3, 9\]"),
        ("linear", [(4, 8), (2, 3, 8)], r"one or two dimensions.*\[2, 3, 8\]"),
        ("linear", [(4, 8), (3, 8), (5,)], r"bias of shape \[5\].*\[4, 3\]"),
        ("linear", [(), (3, 8)], "at least one dimension"),
        ("matmul", [(4, 8), (9, 3)], r"inner dimensions must match.*\[4, 8\].*\[9, 3\]"),
        ("matmul", [(2, 4, 8), (3, 8, 3)], r"\(2\) must match.*\(3\)"),
        ("addmm", [(3,), (2, 4, 8), (8, 3)], r"must be matrices.*\[2, 4, 8\]"),
        ("addmm", [(4, 2), (4, 8), (8, 3)], r"input of shape \[4, 2\].*\[4, 3\]"),
    ],
)
def test_mismatched_shapes_name_the_values_and_the_rule(backend, name, shapes, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(backend.ops, name)(*operands(backend, *shapes))
    check_against_torch(backend.ops.linear, F.linear, operands(backend, (4, 8), (3, 8)))


def test_mismatched_dtypes(backend):
    x, weight, bias = operands(backend, (4, 8), (3, 8), (3,))
    with pytest.raises(RuntimeError, match=r"weight must have the dtype BFloat16.*Half"):
        backend.ops.linear(x, weight.half())
    with pytest.raises(RuntimeError, match=r"bias must have the dtype BFloat16.*Float"):
        backend.ops.linear(x, weight, bias.float())
    with pytest.raises(RuntimeError, match=r"out_dtype must be float32 or.*Double"):
        backend.ops.linear(x, weight, out_dtype=torch.float64)
