"""Streams, graphs, threads, `out=` and forced configs on a GPU."""

from dataclasses import replace

import pytest
import torch

import torchlass
from support.checking import MENU, assert_exact, embed, integers
from torchlass._plan.device import describe_device

pytestmark = pytest.mark.gpu

# Decode, split-K, several waves, and ragged.
SHAPES = [(8, 1024, 4096), (200, 264, 8192), (4096, 4096, 2048), (1001, 1003, 1005)]


def test_hopper_is_the_default_there(hopper):
    layer = torchlass.Linear(512, 1024, device="cuda", dtype=torch.bfloat16)
    with torchlass.record() as calls:
        layer(integers(2048, 512, grad=True)).sum().backward()
    assert [(c.m, c.n, c.k) for c in calls] == [
        (2048, 1024, 512),
        (2048, 512, 1024),
        (1024, 512, 2048),
    ]
    assert {call.config.kernel for call in calls} == {"hopper"}


def test_frozen_weight_costs_no_gemm():
    with torchlass.record() as calls:
        torchlass.linear(integers(64, 32, grad=True), integers(16, 32)).sum().backward()
    assert len(calls) == 2


def test_every_listed_config_runs():
    a, b = integers(70, 520), integers(520, 136)
    listed = torchlass.configs(a, b)
    with torchlass.record() as calls:
        expected = torchlass.matmul(a, b)
    assert calls[0].config == listed[0]
    assert_exact(expected, a.double() @ b.double())
    assert all(torch.equal(torchlass.matmul(a, b, config=config), expected) for config in listed)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"tile": (100, 100, 64)}, "no kernel with that tile"),
        ({"split_k": 64}, "each of 64 parts needs"),
        ({"split_k": 0}, "split_k must be positive"),
        ({"cluster": (2, 1)}, "no clusters"),
        ({"split_k": 2, "reduction": "stream"}, "no stream-K"),
        ({"split_k": 2, "reduction": "atomic"}, "reduction must be"),
    ],
)
def test_a_config_that_cannot_run_is_refused(change, rule):
    config = next(config for config in MENU if config.kernel == "portable")
    x, weight = integers(16, 64), integers(8, 64)
    with pytest.raises(ValueError, match=f"m=16, n=8, k=64: .*{rule}"):
        torchlass.linear(x, weight, config=replace(config, **change))
    assert_exact(torchlass.linear(x, weight, config=config), x.double() @ weight.double().T)


def test_mismatched_devices():
    with pytest.raises(RuntimeError, match=r"same device.*cuda:0 and the weight is on cpu"):
        torchlass.linear(integers(4, 8), integers(3, 8, device="cpu"))
    with pytest.raises(RuntimeError, match=r"same device.*cuda:0 and the bias is on cpu"):
        torchlass.linear(integers(4, 8), integers(3, 8), integers(3, device="cpu"))


def test_out_of_any_layout_or_overlap():
    a, b, c = integers(264, 264), integers(264, 264), integers(264, 264)
    product = a.double() @ b.double()
    for out in (a.new_empty(0), embed(c, transposed=True), embed(c, offset=1, pad=1)):
        assert torchlass.matmul(a, b, out=out) is out
        assert_exact(out, product)
    for total in (c.clone(), embed(c, offset=1, pad=1)):
        assert_exact(torchlass.addmm(total, a, b, out=total), product + c)
    assert_exact(torchlass.matmul(a, b, out=a), product)
    assert a._version > 0
    with pytest.raises(RuntimeError, match="out must have the dtype BFloat16"):
        torchlass.matmul(a, b, out=c.half())
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torchlass.matmul(a.requires_grad_(), b, out=c)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.isolated
def test_two_streams_and_two_graphs_at_once(m, n, k):
    x, weight = integers(m + 1, k), integers(n, k)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    graphs, outputs = [], []
    for _ in streams:
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append(torchlass.linear(x, weight))
    torch.cuda.synchronize()
    for _ in range(4):
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                outputs.append(torchlass.linear(x, weight))
    torch.cuda.synchronize()
    del graphs[0]
    outputs[1].zero_()
    graphs[0].replay()
    exact = x.double() @ weight.double().T
    for output in outputs:
        assert_exact(output, exact)


@pytest.mark.parametrize("size", [256, 1001, 2048])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_each_call_waits_for_the_one_that_wrote_its_weight(size, dtype):
    shift = torch.eye(size, device="cuda", dtype=dtype).roll(1, 0)
    start = y = integers(size, size, dtype=dtype)
    for _ in range(50):
        y = torchlass.linear(shift, torchlass.linear(shift, y))
    assert_exact(y, start.roll((50, 50), (0, 1)))


@pytest.mark.isolated
def test_no_block_leaves_before_its_peers_last_arrival(hopper):
    """Short tiles whose blocks overlap the next kernel's."""
    a, b = integers(8192, 256), integers(256, 8)
    graph = torch.cuda.CUDAGraph()
    clustered = [config for config in torchlass.configs(a, b) if config.cluster != (1, 1)][:60]
    with torch.cuda.graph(graph):
        outputs = [torchlass.matmul(a, b, config=config) for config in clustered for _ in range(20)]
    for _ in range(50):
        graph.replay()
    assert all(torch.equal(output, outputs[0]) for output in outputs)
    assert_exact(outputs[0], a.double() @ b.double())


def test_each_call_waits_for_the_one_that_wrote_its_bias_and_residual():
    """In a graph, so that consecutive kernels really overlap."""
    x, weight = integers(512, 64), torch.zeros(512, 64, device="cuda", dtype=torch.bfloat16)
    start = y = integers(512, 512)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(51):
            y = torchlass.addmm(y, x, weight.T, beta=-1)
        last = torchlass.linear(x, weight, y[7])
    graph.replay()
    assert_exact(y, -start)
    assert_exact(last, -start[7].expand(512, 512))


@pytest.mark.isolated
def test_a_green_context_stays_current(hopper):
    from torch.cuda.green_contexts import GreenContext

    cases = [(integers(m, k), integers(n, k)) for m, n, k in SHAPES]
    torch.cuda.synchronize()
    context = GreenContext.create(32, 0)
    context.set_context()
    outputs = []
    for x, weight in cases:
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**7)
        outputs.append(torchlass.linear(late.copy_(x), weight))
    context.pop_context()
    torch.cuda.synchronize()
    for y, (x, weight) in zip(outputs, cases, strict=True):
        assert_exact(y, x.double() @ weight.double().T)
    device = describe_device(0)
    assert device.resident_clusters[0][0] == device.sms
    assert device.resident_clusters[0][1] > 32
