"""Under batch_invariant=True, a row's bits do not depend on the other rows."""

import functools
from dataclasses import replace

import pytest
import torch

import torchlass
from support.checking import gradients, precision, preferring
from torchlass._plan import tuning
from torchlass._plan.candidates import kernel_key
from torchlass._spec.dtypes import DTYPES, FLOATS, torch_dtype_name
from torchlass._spec.families import FAMILIES

pytestmark = pytest.mark.gpu

OPS = {
    "linear": (torchlass.linear, ["nk", "n"]),
    "linear gelu": (functools.partial(torchlass.linear, activation="gelu"), ["nk", "n"]),
    "mlp": (torchlass.mlp, ["nk", "kn", "n", "k"]),
    "mlp tanh": (
        functools.partial(torchlass.mlp, activation="gelu_tanh", recompute=True),
        ["nk", "kn"],
    ),
    "gated_mlp": (torchlass.gated_mlp, ["nk", "nk", "kn", "n", "n"]),
}
# First row and row count.
SLICES = [(0, 1), (777, 1), (5, 3), (100, 17), (1, 64), (33, 130), (200, 700)]


class Layer:
    """One op with fixed weights, and a batch whose slices it can be run on."""

    def __init__(self, op, dtype, n, k):
        self.function, shapes = OPS[op]
        options = {"device": "cuda", "dtype": getattr(torch, torch_dtype_name(dtype))}
        sizes = [[{"n": n, "k": k}[letter] for letter in letters] for letters in shapes]
        self.weights = [
            (torch.randn(size, **options) * size[-1] ** -0.5).requires_grad_() for size in sizes
        ]
        self.x = torch.randn(2100, k, **options)
        self.dy = torch.randn(2100, n if op.startswith("linear") else k, **options)

    def bits(self, rows=slice(None)):
        x = self.x[rows].clone().requires_grad_()
        with torchlass.flags(batch_invariant=True):
            y = self.function(x, *self.weights)
        # Outside the block, since backward must keep forward's flags.
        dx, *_ = gradients(y, [x, *self.weights], self.dy[rows].clone())
        return torch.cat([y.detach(), dx], 1).view(torch.uint8)

    def assert_invariant(self):
        whole = self.bits()
        for first, count in SLICES:
            rows = slice(first, first + count)
            assert torch.equal(self.bits(rows), whole[rows]), rows


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1001, 523), (48, 2048)])
@pytest.mark.parametrize("op", OPS)
def test_any_number_of_rows_in_any_place(op, n, k, dtype):
    with precision(dtype):
        Layer(op, dtype, n, k).assert_invariant()


@pytest.mark.parametrize("dtype", ["bfloat16", *FLOATS])
@pytest.mark.parametrize("op", OPS)
def test_every_tile_that_may_be_chosen_agrees(op, dtype):
    layer = Layer(op, dtype, 520, 392)
    keys = {kernel_key(t) for f in FAMILIES.values() for t in f.tilings if dtype in t.dtypes}
    with precision(dtype):
        expected = layer.bits()
        for key in keys:
            with preferring(lambda config, key=key: kernel_key(config) == key):
                assert torch.equal(layer.bits(), expected), key


def test_tuning_changes_nothing():
    layer, rows = Layer("linear", "bfloat16", 256, 8192), slice(0, 8)
    expected = layer.bits()[rows]
    try:
        with torchlass.tune():
            assert torch.equal(layer.bits(rows), expected)
        assert any(config.split_k > 1 for config in tuning._winners.values())
    finally:
        tuning._winners.clear()


def test_compiled_code_follows_the_flag():
    x = torch.randn(8, 8192, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(256, 8192, device="cuda", dtype=torch.bfloat16)
    compiled = torch.compile(torchlass.linear, fullgraph=True, backend="aot_eager")
    with torchlass.record() as calls:
        compiled(x, weight)
        with torchlass.flags(batch_invariant=True):
            compiled(x, weight)
    assert [call.config.split_k > 1 for call in calls] == [True, False]


def test_a_config_that_splits_k_is_refused():
    x = torch.randn(512, 512, device="cuda", dtype=torch.bfloat16)
    with torchlass.flags(batch_invariant=True):
        listed = torchlass.configs(x, x)
        assert {config.split_k for config in listed} == {1}
        with pytest.raises(ValueError, match="batch_invariant=True rules out"):
            torchlass.matmul(x, x, config=replace(listed[0], split_k=2))
