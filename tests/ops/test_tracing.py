"""opcheck, torch.compile and torch.export."""

import pytest
import torch

from support.checking import assert_exact, gradients, integers


def test_opcheck(backend):
    def new(*shape, **options):
        return integers(*shape, device=backend.device, grad=True, **options)

    ops = torch.ops.torchlass
    samples = [
        (ops.gemm, (new(2, 5, 16), new(7, 16), new(7), new(5, 7), 0.5, 2.0)),
        (
            ops.gemm,
            (new(2, 5, 16), new(2, 16, 8).detach().mT.requires_grad_(), None, None, 1.0, 1.0, True),
        ),
        (ops.gemm_into, (new(5, 8).detach(), new(5, 16).detach(), new(8, 16).detach())),
        (
            ops.gemm_with_sums,
            (new(5, 8).detach(), new(5, 16).detach(), False, 1.0, True, False, ""),
        ),
        (
            ops.gemm_fused,
            (
                "gated",
                [new(rows, 16).detach() for rows in (5, 8, 8)],
                [None],
                [],
                [],
                "silu",
                [],
                3,
                False,
                True,
                "",
            ),
        ),
        (ops.activation_gradient, (new(5, 13).detach(), new(5, 13).detach(), "gelu")),
        (ops.align, (new(5, 13),)),
        (ops.cast_weights, ([new(n, 4).detach().float() for n in (6, 3)], torch.float16)),
        (ops.join_adapters, ([new(3, 16).detach()], [new(5, 3).detach()], [2.0], torch.float16)),
        (ops.split_adapters, ([None, new(5, 8).detach()], [3], [2.0], torch.float32)),
        (ops.linear, (new(5, 16), new(8, 16), new(8))),
        (ops.matmul, (new(2, 1, 5, 16), new(3, 16, 8))),
        (ops.addmm, (new(5, 8), new(5, 16), new(16, 8))),
    ]
    for op, arguments in samples:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("features", [16, 13])
def test_compile_keeps_the_token_count_symbolic(backend, features):
    weight = integers(features, 24, device=backend.device, grad=True)
    bias = integers(features, device=backend.device, grad=True)

    def layer(x):
        return backend.ops.linear(x, weight, bias).relu()

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in [(5, "default"), (8, "fail_on_recompile"), (300, "fail_on_recompile")]:
        x = integers(3, tokens, 24, device=backend.device, grad=True)
        grad = integers(3, tokens, features, device=backend.device)
        with torch.compiler.set_stance(stance):
            actual = compiled(x)
        expected = layer(x)
        assert_exact(actual, expected)
        leaves = (x, weight, bias)
        for ours, eager in zip(
            gradients(actual, leaves, grad), gradients(expected, leaves, grad), strict=True
        ):
            assert_exact(ours, eager)


def test_export_keeps_the_operator(backend):
    class Product(torch.nn.Module):
        def forward(self, x, other):
            return backend.ops.matmul(x, other)

    other = integers(16, 8, device=backend.device)
    example = (integers(5, 16, device=backend.device), other)
    program = torch.export.export(
        Product(), example, dynamic_shapes=({0: torch.export.Dim("m")}, None)
    )
    assert "torchlass" in str(program.graph)
    x = integers(9, 16, device=backend.device)
    assert_exact(program.module()(x, other), x.double() @ other.double())
