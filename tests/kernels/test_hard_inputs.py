"""Inputs of the kinds that break GEMM libraries."""

import concurrent.futures
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torchlass
from benchmarks.busy_gpu import Holder
from support.checking import as_float64, assert_exact, assert_repeatable, embed, gradients, integers

pytestmark = pytest.mark.gpu
each_width = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
isolated = pytest.mark.isolated


def one_config_of_each_kind(a, b):
    kinds = {
        (c.kernel, c.schedule, c.swap, c.split_k > 1 and c.reduction): c
        for c in reversed(torchlass.configs(a, b))
    }
    return kinds.values()


def behind_a_small_parameter(tensor):
    flat = torch.cat([tensor.new_zeros(3), tensor.flatten()])
    return flat[3:].view(tensor.shape)


@isolated
@each_width
def test_one_misaligned_pointer_after_an_aligned_call(dtype):
    tensors = [integers(*s, dtype=dtype) for s in [(520, 264), (392, 264), (392,), (520, 392)]]
    x, weight, bias, residual = as_float64(*tensors)
    for moved, activation in itertools.product([None, 0, 1, 2, 3], [None, "relu"]):
        given = [behind_a_small_parameter(t) if i == moved else t for i, t in enumerate(tensors)]
        pre = F.linear(x, weight, bias)
        assert_exact(
            torchlass.linear(*given[:3], activation=activation, residual=given[3]),
            (pre.relu() if activation else pre) + residual,
        )
    out = behind_a_small_parameter(tensors[3])
    assert_exact(torchlass.matmul(tensors[0], tensors[1].T, out=out), x @ weight.T)


@isolated
@each_width
def test_size_one_dimensions_with_any_stride_and_expanded_batches(dtype):
    storage = integers(2**16, dtype=dtype)
    for stride in (0, 1, 7, 2**45):
        for a, b in [
            (((1, 72), (stride, 1)), ((72, 40), (65, 1))),
            (((40, 1), (65, stride)), ((1, 72), (stride, 1))),
            (((40, 72), (72, 1)), ((72, 1), (8, stride))),
            (((1, 40, 72), (stride, 72, 1)), ((1, 72, 40), (stride, 1, 72))),
            (((5, 40, 72), (0, 72, 1)), ((5, 72, 40), (4096, 1, 72))),
            (((5, 40, 72), (4096, 72, 1)), ((5, 72, 40), (0, 1, 73))),
        ]:
            a, b = storage.as_strided(*a), storage.as_strided(*b)
            for config in one_config_of_each_kind(a, b):
                assert_exact(torchlass.matmul(a, b, config=config), a.double() @ b.double())


@each_width
@pytest.mark.parametrize("activation", [None, "relu"])
def test_gradients_that_arrive_from_sum_and_cat(dtype, activation):
    tensors = [integers(*s, dtype=dtype, grad=True) for s in [(200, 72), (136, 72), (136,)]]
    scale = integers(200, 139)

    def of_both_losses(layer, inputs):
        joined = torch.cat([inputs[0].new_zeros(200, 3), layer(*inputs)], 1)
        return *torch.autograd.grad(layer(*inputs).sum(), inputs), *gradients(joined, inputs, scale)

    ours = of_both_losses(lambda *t: torchlass.linear(*t, activation=activation), tensors)
    exact = of_both_losses(
        lambda *t: F.linear(*t).relu() if activation else F.linear(*t), as_float64(*tensors)
    )
    for actual, expected in zip(ours, exact, strict=True):
        assert_exact(actual, expected)


@each_width
def test_a_vocabulary_of_50257(dtype):
    tensors = [integers(*s, dtype=dtype, grad=True) for s in [(264, 768), (50257, 768), (50257,)]]
    grad, exact = integers(264, 50257), as_float64(*tensors)
    y, expected = torchlass.linear(*tensors), F.linear(*exact)
    for actual, truth in zip(
        (y, *gradients(y, tensors, grad)),
        (expected, *gradients(expected, exact, grad)),
        strict=True,
    ):
        assert_exact(actual, truth)


@pytest.mark.parametrize(
    ("dtype", "m", "has_bias"), [(torch.bfloat16, 4096, False), (torch.float16, 4227, True)]
)
@pytest.mark.parametrize("n", range(16385, 16392))
def test_a_wide_unaligned_output_goes_by_classes_of_rows(dtype, m, has_bias, n):
    x, weight = (embed(integers(rows, 72, dtype=dtype)) for rows in (m, n))
    tensors = [x, weight] + [integers(2 * n, dtype=dtype)[::2]] * has_bias
    with torchlass.record() as calls:
        y = torchlass.linear(*tensors)
    assert_exact(y, F.linear(*as_float64(*tensors)))
    assert y.is_contiguous() and calls[0].m == m // (8 // math.gcd(n, 8))


@pytest.mark.parametrize("offset", [8, 3])
def test_classes_of_rows_stay_inside_their_output(offset):
    a, b = integers(4096, 64), integers(16389, 64).t()
    room = torch.full((4096 * 16389 + 64,), 7.0, device="cuda", dtype=a.dtype)
    out = room[offset : offset - 64].view(4096, 16389)
    torchlass.matmul(a, b, out=out)
    assert_exact(out, a.double() @ b.double())
    assert (room[:offset] == 7).all() and (room[offset - 64 :] == 7).all()


@each_width
def test_a_nan_taints_only_its_row_and_column(dtype):
    a, b = integers(200, 333, dtype=dtype), integers(333, 136, dtype=dtype)
    a[129, 332] = b[0, 64] = torch.nan
    a, b = embed(a), embed(b)
    exact = (a.double() @ b.double()).to(dtype)
    for config in one_config_of_each_kind(a, b):
        actual = torchlass.matmul(a, b, config=config)
        torch.testing.assert_close(actual, exact, rtol=0, atol=0, equal_nan=True)


@isolated
@each_width
def test_offsets_past_32_bits(dtype):
    storage = torch.empty(2**32 + 2**20, device="cuda", dtype=dtype)
    check_rows_with_a_huge_stride(storage, offset=0)
    check_rows_with_a_huge_stride(storage, offset=1)


def check_rows_with_a_huge_stride(storage, offset):
    """As each of the operands, the source and the output."""
    dtype = storage.dtype
    x, weight, source, out = (
        storage.as_strided((3, 256), (2**31 + 64, 1), 1024 * i + offset) for i in range(4)
    )
    for tensor in (x, weight, source):
        tensor.copy_(integers(3, 256))
    other, mix = integers(256, 256, dtype=dtype), integers(3, 3, dtype=dtype)
    # `out` shares its storage with the rest, so only a call without them writes it in place.
    for a, b in [(x, other), (x.clone(), other), (mix, weight), (x.T, weight), (other, weight.T)]:
        exact = a.double() @ b.double()
        for config in one_config_of_each_kind(a, b):
            assert_exact(torchlass.matmul(a, b, config=config), exact)
            if exact.shape == out.shape:
                assert_exact(torchlass.matmul(a, b, out=out.zero_(), config=config), exact)
                assert_exact(torchlass.addmm(source, a, b, config=config), exact + source)


@isolated
@pytest.mark.parametrize(
    ("dtype", "n"), [(torch.bfloat16, 1032), (torch.bfloat16, 1027), (torch.float32, 1032)], ids=str
)
def test_over_2_to_the_31_elements(dtype, n):
    """First as an output, and then as an operand."""
    pattern, weight = integers(1024, 16, dtype=dtype), integers(n, 16, dtype=dtype).sign()
    exact = pattern.double() @ weight.double().T
    y = torchlass.linear(pattern.repeat(2056, 1), weight)
    assert y.numel() > 2**31
    assert all((part == exact.to(dtype)).all() for part in y.view(8, 257, 1024, n))
    back = torchlass.matmul(y, weight).view(2056, 1024, 16)
    assert (back == (exact @ weight.double()).to(dtype)).all()


@isolated
@each_width
def test_a_batch_over_65535(dtype):
    a, b = integers(70000, 3, 65, dtype=dtype), integers(70000, 65, 2, dtype=dtype)
    exact = a.double() @ b.double()
    for config in one_config_of_each_kind(a, b):
        assert_exact(torchlass.matmul(a, b, config=config), exact)


@isolated
@each_width
def test_first_calls_on_threads_with_no_context(dtype):
    x = torch.ones(1024, 1024, device="cuda", dtype=dtype, requires_grad=True)
    y = concurrent.futures.ThreadPoolExecutor().submit(torchlass.linear, x, x).result()
    y.backward(torch.ones_like(y))
    assert (y == 1024).all() and (x.grad == 2048).all()


@isolated
@each_width
def test_no_block_waits_for_one_that_has_not_started(dtype):
    """The holder gives its SMs back only after the GEMMs end, and fails if they do not."""
    holder = Holder(torch.cuda.get_device_properties().multi_processor_count // 4)
    for m, n, k in [(4096, 4096, 2048), (8, 4096, 4096)]:
        a, b = integers(m, k, dtype=dtype), integers(k, n, dtype=dtype)
        configs = one_config_of_each_kind(a, b)
        # Loading a kernel, or growing the allocator's pool, can wait for the holder.
        outputs = [torchlass.matmul(a, b, config=config).zero_() for config in configs]
        with holder.holding():
            for config, out in zip(configs, outputs, strict=True):
                torchlass.matmul(a, b, out=out, config=config)
            torch.cuda.current_stream().synchronize()
        for out in outputs:
            assert_exact(out, a.double() @ b.double())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_width
def test_tensors_on_a_device_that_is_not_current(dtype):
    for device in ("cuda:0", "cuda:1"):
        x, weight = (integers(1001, 523, dtype=dtype, device=device) for _ in range(2))
        assert_exact(torchlass.linear(x, weight), x.double() @ weight.double().T)
        assert torch.cuda.current_device() == 0


@isolated
@each_width
def test_a_thousand_repeats_through_the_fused_epilogues(dtype):
    x, gate, up, down, grad = (
        torch.randn(shape, device="cuda", dtype=dtype)
        for shape in [(8192, 128), (2048, 128), (2048, 128), (128, 2048), (8192, 128)]
    )

    def input_gradient(function, *weights):
        leaf = x.detach().requires_grad_()
        y = function(leaf, *weights, residual=x)
        return y.detach() + gradients(y, [leaf], grad)[0]

    assert_repeatable(lambda: input_gradient(torchlass.mlp, up, down))
    assert_repeatable(lambda: input_gradient(torchlass.gated_mlp, gate, up, down))
