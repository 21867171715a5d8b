"""The pass that rounds to FP8, against its host reference, where a block takes many squares."""

import pytest
import torch

import torchlass

pytestmark = pytest.mark.gpu
ops = torch.ops.torchlass
# With the widths below, several times as many squares as an H100 holds blocks, and two edges.
ROWS = 35 * 128 + 21


def uneven(rows, cols, dtype):
    """Rows and columns of many sizes, so that a scale from another square would show."""
    sizes = [2.0 ** torch.randint(-4, 4, shape) for shape in [(rows, 1), (cols,)]]
    return (torch.randn(rows, cols) * sizes[0] * sizes[1]).to(dtype)


def on_gpu(given):
    if isinstance(given, list):
        return [*map(on_gpu, given)]
    return given.cuda() if isinstance(given, torch.Tensor) else given


def assert_as_on_host(operator, *arguments, sums_at=None):
    expected = operator(*arguments)
    for number, found in enumerate(operator(*on_gpu([*arguments]))):
        found, wanted = found.cpu().float(), expected[number].float()
        if number == sums_at:
            assert (found - wanted).norm() <= 1e-6 * wanted.norm()
        else:
            assert torch.equal(found, wanted), number
    return expected


@pytest.mark.parametrize(
    ("dtype", "stacks", "plain", "transposed"),
    [
        (torch.bfloat16, False, 1, 1),
        (torch.float16, True, 128, 128),
        (torch.float32, False, 1, 128),
    ],
)
def test_joined_matrices(dtype, stacks, plain, transposed, hopper):
    shapes = [(size, ROWS) if stacks else (ROWS, size) for size in (2500, 100, 1200)]
    matrices = [uneven(*shape, dtype) for shape in shapes]
    assert_as_on_host(ops.to_fp8, matrices, stacks, plain, transposed, True, sums_at=4)


@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.bfloat16, 2), (torch.float16, 1), (torch.float32, 2)]
)
def test_a_hidden_layer_and_its_gradients(dtype, count, hopper):
    """This activation rounds nothing, so the host's bits are the device's."""
    grad, *pre = (uneven(ROWS, 1900, dtype) for _ in range(1 + count))
    _, _, *kept = assert_as_on_host(ops.hidden_to_fp8, pre, "relu", True)
    gradients = ops.hidden_gradients_to_fp8
    assert_as_on_host(gradients, grad, kept, "relu", True, True, True, True, sums_at=4)
    assert_as_on_host(gradients, None, kept, "relu", False, False, False, True)
    assert_as_on_host(gradients, grad, kept, "relu", True, False, False, False)


def test_a_norm_is_rounded_as_its_own_output_would_be(hopper):
    x, weight, bias = on_gpu([uneven(rows, 3848, torch.bfloat16) for rows in (ROWS, 1, 1)])
    normed = torchlass.norm(x, weight[0], bias[0], kind="layer", eps=1e-5)
    found = ops.normed_to_fp8(x, weight[0], bias[0], 1e-5, 0.0, True, x.dtype, 128)
    for ours, plain in zip(found, ops.to_fp8([normed], False, 1, 128, False), strict=False):
        assert torch.equal(ours.float(), plain.float())
